"""Posts each verdict to a Slack or Mattermost webhook.

CHAT_WEBHOOK_URL=https://... hvd-debug run --exec 'python post_to_chat.py' -- ...
"""

import html
import json
import os
import sys
import urllib.request

verdict = json.load(sys.stdin)
lines = [f"{verdict['status'].upper()}: {verdict['summary']}"]
for finding in verdict["findings"][:1]:
    if place := finding["location"]:
        lines.append(f"{place['file']}:{place['line']} in {place['function']}")
lines += [f"Bundle: {path}" for path in sys.argv[1:]]

# The job's own text must not become a link, or mention a channel.
text = html.escape("\n".join(lines), quote=False).replace("`", "'")
body = json.dumps({"text": f"```\n{text}\n```"}).encode()
headers = {"Content-Type": "application/json"}
request = urllib.request.Request(os.environ["CHAT_WEBHOOK_URL"], body, headers)
urllib.request.urlopen(request, timeout=30).close()
