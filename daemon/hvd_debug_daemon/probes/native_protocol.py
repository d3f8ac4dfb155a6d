"""What `native_reader`, a process of its own, and those who start or meet it agree on."""

READER = "hvd_debug_daemon.probes.native_reader"
PAUSE_LIMIT_S = 1.8
EXIT_TRACED = 10
EXIT_DENIED = 11
