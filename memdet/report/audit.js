// Shows one page of findings at a time, so that the browser never holds thousands of pictures.
// Names of files and classes are only ever set as text, never as HTML.
"use strict";

const PAGE_SIZE = 48;
const { cards, kinds } = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const filters = form.elements;
let page = 0;

function addOptions(select, values) {
  const distinct = [...new Set(values)].filter((value) => value !== null).sort();
  for (const value of distinct) select.add(new Option(value, value));
}

function passesFilters(card) {
  if (filters.kind.value && card.kind !== filters.kind.value) return false;
  if (filters.split.value && card.split !== filters.split.value) return false;
  if (filters.class.value && ![card.label, card.suggested].includes(filters.class.value)) return false;
  return card.file.toLowerCase().includes(filters.file.value.trim().toLowerCase());
}

// The picture's coordinates are those of the whole image, so outlines need no conversion.
function fillFigure(figure, card, outline, name) {
  const [x, y, width, height] = card.view;
  figure.querySelector("svg").setAttribute("viewBox", card.view.join(" "));
  for (const [attribute, value] of Object.entries({ x, y, width, height, href: card.crop })) {
    figure.querySelector("image").setAttribute(attribute, value);
  }
  figure.querySelector(".own").setAttribute("points", outline ?? "");
  figure.querySelector("b").textContent = name ?? "nothing";
}

function cardElement(card) {
  const element = document.getElementById("finding").content.cloneNode(true);
  element.querySelector(".title").textContent = `${card.rank}. ${kinds[card.kind]}`;
  element.querySelector(".score").textContent = card.score.toFixed(2);
  fillFigure(element.querySelector(".label"), card, card.label_outline, card.label);
  fillFigure(element.querySelector(".suggested"), card, card.suggested_outline, card.suggested);

  const others = element.querySelector(".others");
  for (const outline of card.others) {
    const polygon = document.createElementNS(others.namespaceURI, "polygon");
    polygon.setAttribute("points", outline);
    others.append(polygon);
  }

  const link = element.querySelector("a");
  link.href = card.address;
  link.title = card.file;
  link.textContent = card.file.split(/[\\/]/).pop();
  element.querySelector(".place").textContent = `in ${card.split}, at ${card.box.map(Math.round).join(", ")}`;
  return element;
}

function show(wantedPage) {
  const matching = cards.filter(passesFilters);
  const lastPage = Math.max(Math.ceil(matching.length / PAGE_SIZE) - 1, 0);
  page = Math.min(Math.max(wantedPage, 0), lastPage);
  const first = page * PAGE_SIZE;
  const shown = matching.slice(first, first + PAGE_SIZE);

  document.getElementById("findings").replaceChildren(...shown.map(cardElement));
  filters.position.value = shown.length ? `${first + 1} to ${first + shown.length} of ${matching.length}` : "none";
  filters.previous.disabled = page === 0;
  filters.next.disabled = page === lastPage;
}

function turnPage(step) {
  show(page + step);
  const top = document.querySelector("header").getBoundingClientRect().bottom + window.scrollY;
  window.scrollTo(0, Math.min(top, window.scrollY));
}

addOptions(filters.split, cards.map((card) => card.split));
addOptions(filters.class, cards.flatMap((card) => [card.label, card.suggested]));
form.addEventListener("input", () => show(0));
form.addEventListener("submit", (event) => event.preventDefault());
filters.previous.addEventListener("click", () => turnPage(-1));
filters.next.addEventListener("click", () => turnPage(1));
show(0);
