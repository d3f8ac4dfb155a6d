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

const all = (selector) => [...document.querySelectorAll(selector)];
// What rows do not show in full: all their operations and hosts, their paths and their errors.
const searched = all("#searched p").map((text) => text.textContent.toLowerCase());
const rows = all("#tables tbody tr");
let chosen = null;

function choose(cell) {
  chosen?.classList.remove("chosen");
  chosen = cell;
  if (!cell) return;
  cell.classList.add("chosen");
  const role = document.querySelector(`.legend .${cell.classList[1]}`).dataset.role;
  const host = cell.parentElement.dataset.host;
  document.getElementById("readout").textContent =
    `Rank ${cell.dataset.rank}${host ? ` on ${host}` : ""}: ${role}`;
}

function showRank(rank) {
  const holds = (element) => holdsRank(element.dataset.ranks, rank);
  // A row of ranks lists its own; an operation's row has a column for each group of ranks.
  const column = all("#operations th[data-ranks]").find(holds);
  for (const row of rows) {
    row.hidden = row.dataset.ranks ? !holds(row) : !row.cells[column?.cellIndex]?.textContent;
  }
  choose(map?.querySelector(`[data-rank="${rank}"]`));
  const host = all("#hosts p").find(holds);
  return host ? `Rank ${rank} is on ${host.textContent} · ` : "";
}

function showText(query) {
  const found = searched.map((text) => text.includes(query));
  for (const row of rows) {
    const inFull = row.dataset.texts?.split(" ").some((index) => found[index]);
    row.hidden = !inFull && !row.textContent.toLowerCase().includes(query);
  }
  choose(null);
  return "";
}

function filterRows() {
  const query = search.value.trim().toLowerCase();
  const rank = /^(?:rank\s*)?(\d+)$/.exec(query);
  const answer = rank ? showRank(Number(rank[1])) : showText(query);
  const count = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
  document.getElementById("matches").textContent = query ? answer + count : "";
}

function searchAndRemember() {
  filterRows();
  history.replaceState(search.value, "");
}

// Each entry of the history keeps its search. A link within the page carries the search along.
function restoreSearch() {
  search.value = history.state ?? search.value;
  searchAndRemember();
}

function setUpMap() {
  const cells = [...map.querySelectorAll(".cell")];

  function lookUp() {
    if (!search || !chosen) return;
    search.value = `rank ${chosen.dataset.rank}`;
    searchAndRemember();
    search.focus();
  }

  map.tabIndex = 0;
  document.getElementById("readout").hidden = false;
  map.addEventListener("focus", () => choose(chosen ?? map.querySelector(".cause") ?? cells[0]));
  map.addEventListener("pointerover", (event) => choose(event.target.closest(".cell") ?? chosen));
  map.addEventListener("click", (event) => event.target.closest(".cell") && lookUp());
  map.addEventListener("keydown", (event) => {
    const at = cells.indexOf(chosen);
    const host = [...chosen.parentElement.querySelectorAll(".cell")];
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
    else choose(cells[target] ?? chosen);
    event.preventDefault();
  });
}

if (map) setUpMap();
if (search) {
  search.hidden = false;
  search.addEventListener("input", searchAndRemember);
  window.addEventListener("popstate", restoreSearch);
  if (history.state) restoreSearch();
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
      search.select();
    }
  });
}
