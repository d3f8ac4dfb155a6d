"use strict";
// The page is whole without this script, which adds the search and the map's keys.
const search = document.getElementById("search");
const map = document.getElementById("map");

function holdsRank(ranges, rank) {
  return ranges.split(",").some((range) => {
    const [first, last = first] = range.split("-").map(Number);
    return first <= rank && rank <= last;
  });
}

function filterRows() {
  const query = search.value.trim().toLowerCase();
  const rank = /^(?:rank\s*)?(\d+)$/.exec(query);
  const rows = [...document.querySelectorAll("#tables tbody tr")];
  const holds = (element) => holdsRank(element.dataset.ranks, Number(rank[1]));
  // A row of ranks lists its own; an operation's row has a column for each group of ranks.
  const column = rank && [...document.querySelectorAll("#operations th[data-ranks]")].find(holds);
  for (const row of rows) {
    if (!rank) row.hidden = !row.textContent.toLowerCase().includes(query);
    else if (row.dataset.ranks) row.hidden = !holds(row);
    else row.hidden = !row.cells[column?.cellIndex]?.textContent;
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("matches").textContent = query ? `${shown} of ${rows.length} rows` : "";
}

function setUpMap() {
  const cells = [...map.querySelectorAll(".cell")];
  const readout = document.getElementById("readout");
  let chosen = null;

  function choose(cell) {
    if (!cell) return;
    chosen?.classList.remove("chosen");
    chosen = cell;
    cell.classList.add("chosen");
    const role = document.querySelector(`.legend .${cell.classList[1]}`).dataset.role;
    const host = cell.parentElement.dataset.host;
    readout.textContent = `Rank ${cell.dataset.rank}${host ? ` on ${host}` : ""}: ${role}`;
  }

  function lookUp() {
    if (!search || !chosen) return;
    search.value = `rank ${chosen.dataset.rank}`;
    filterRows();
    search.focus();
  }

  map.tabIndex = 0;
  readout.hidden = false;
  map.addEventListener("focus", () => choose(chosen ?? map.querySelector(".cause") ?? cells[0]));
  map.addEventListener("pointerover", (event) => choose(event.target.closest(".cell")));
  map.addEventListener("click", (event) => event.target.closest(".cell") && lookUp());
  map.addEventListener("keydown", (event) => {
    const at = cells.indexOf(chosen);
    const host = [...chosen.parentElement.children];
    const target = {
      ArrowRight: at + 1,
      ArrowLeft: at - 1,
      ArrowDown: cells.indexOf(host[host.length - 1]) + 1,
      ArrowUp: cells.indexOf(cells[cells.indexOf(host[0]) - 1]?.parentElement.children[0]),
      Home: 0,
      End: cells.length - 1,
    }[event.key];
    if (event.key === "Enter") lookUp();
    else if (target === undefined || event.altKey || event.metaKey) return;
    else choose(cells[target]);
    event.preventDefault();
  });
}

if (map) setUpMap();
if (search) {
  search.hidden = false;
  search.addEventListener("input", filterRows);
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
    }
  });
}
