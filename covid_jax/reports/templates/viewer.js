const data = JSON.parse(document.getElementById("data").textContent);
const layerToggles = [...document.querySelectorAll("[data-layer]")];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const findNearestIndex = (values, target) =>
  values.reduce((best, value, index) => Math.abs(value - target) < Math.abs(values[best] - target) ? index : best, 0);

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The page is a function of `state`, which is stored in the history entry so that Back restores it.
let state, renderPage;

function initViewer(initialState, render) {
  const layers = Object.fromEntries(layerToggles.map(toggle => [toggle.dataset.layer, toggle.checked]));
  state = history.state ?? {...initialState, layers};
  renderPage = render;
  // Labels keep their size on screen, so a pane is rendered again when its size changes.
  const observer = new ResizeObserver(() => render());
  document.querySelectorAll(".panes svg").forEach(svg => observer.observe(svg));
  matchMedia("print").addEventListener("change", render);
  updatePage();
}

function updatePage() {
  for (const toggle of layerToggles) {
    toggle.checked = state.layers[toggle.dataset.layer];
    document.body.classList.toggle(`hide-${toggle.dataset.layer}`, !toggle.checked);
  }
  renderPage();
  try {
    history.replaceState(state, "");
  } catch {
    // Safari rate-limits replaceState. The next update stores the state again.
  }
}

// A viewport is a zoom factor and a centre, as fractions of the image's width and height.
const createViewport = () => ({zoom: 1, x: 0.5, y: 0.5});

// Binds the controls of the pane `id` to `state` through the given accessors, and returns its render function.
// `getCrosshair` returns, and `setCrosshair` takes, [x, y] as fractions of the image's width and height.
function createPane(id, {getStack, getIndex, setIndex, getViewport, getCrosshair, setCrosshair}) {
  const figure = document.getElementById(id), frame = figure.querySelector(".frame");
  const svg = figure.querySelector("svg"), image = svg.querySelector("image"), slider = figure.querySelector("input");

  function showView(index) {
    setIndex(clamp(index, 0, getStack().views.length - 1));
    updatePage();
  }
  function moveViewport(zoomFactor, dx = 0, dy = 0) {
    const viewport = getViewport(), zoom = clamp(viewport.zoom * zoomFactor, 1, 12), half = 0.5 / zoom;
    Object.assign(viewport, {zoom, x: clamp(viewport.x + dx, half, 1 - half), y: clamp(viewport.y + dy, half, 1 - half)});
    updatePage();
  }
  function toggleMaximised() {
    state.maximised = state.maximised === id ? null : id;
    updatePage();
  }
  const panDirections = {ArrowUp: [0, -1], ArrowLeft: [-1, 0], ArrowDown: [0, 1], ArrowRight: [1, 0]};
  const viewOffsets = {ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1, PageUp: -10, PageDown: 10};
  const zoomFactors = {"+": 1.5, "=": 1.5, "-": 1 / 1.5, "0": 0};
  frame.addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.shiftKey && event.key in panDirections) moveViewport(1, ...panDirections[event.key].map(sign => 0.1 * sign / getViewport().zoom));
    else if (event.key.toLowerCase() === "f" || (event.key === "Escape" && state.maximised === id)) toggleMaximised();
    else if (event.key in viewOffsets) showView(getIndex() + viewOffsets[event.key]);
    else if (event.key in zoomFactors) moveViewport(zoomFactors[event.key]);
    else return;
    event.preventDefault();
  });
  frame.addEventListener("wheel", event => {
    if (!figure.contains(document.activeElement)) return;
    event.preventDefault();
    if (event.ctrlKey) moveViewport(event.deltaY < 0 ? 1.15 : 1 / 1.15);
    else showView(getIndex() + Math.sign(event.deltaY));
  }, {passive: false});
  let dragDistance = 0;
  svg.addEventListener("pointerdown", () => dragDistance = 0);
  svg.addEventListener("click", event => {
    if (!setCrosshair || dragDistance > 3) return;
    const view = getStack().views[getIndex()], point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    setCrosshair([point.x / view.width, point.y / view.height]);
    updatePage();
  });
  svg.addEventListener("pointermove", event => {
    if (event.buttons !== 1) return;
    dragDistance += Math.hypot(event.movementX, event.movementY);
    const view = getStack().views[getIndex()], scale = svg.getScreenCTM().a;
    moveViewport(1, -event.movementX / scale / view.width, -event.movementY / scale / view.height);
  });
  for (const button of figure.querySelectorAll("[data-zoom]")) button.addEventListener("click", () => moveViewport(+button.dataset.zoom));
  figure.querySelector(".maximise").addEventListener("click", toggleMaximised);
  slider.addEventListener("input", () => showView(slider.valueAsNumber));

  return function renderPane() {
    const {width, height, image: jpeg, outlines, labels = {}} = getStack().views[getIndex()], {zoom, x, y} = getViewport();
    figure.classList.toggle("maximised", state.maximised === id);
    svg.setAttribute("viewBox", [width * (x - 0.5 / zoom), height * (y - 0.5 / zoom), width / zoom, height / zoom].join(" "));
    setAttributes(image, {width, height, href: `data:image/jpeg;base64,${jpeg}`});
    if (getCrosshair) {
      const [column, row] = getCrosshair(), [vertical, horizontal] = svg.querySelectorAll(".crosshair");
      setAttributes(vertical, {x1: column * width, x2: column * width, y2: height});
      setAttributes(horizontal, {y1: row * height, y2: row * height, x2: width});
    }
    const fontSize = Math.max(12 / svg.getScreenCTM().a, 15 / zoom);  // at least 12 pixels on screen
    svg.querySelector(".labels").replaceChildren(...Object.entries(labels).map(([textContent, [x, y]]) => {
      const text = Object.assign(document.createElementNS(svg.namespaceURI, "text"), {textContent});
      return setAttributes(text, {x, y, "font-size": fontSize});
    }));
    for (const path of svg.querySelectorAll("path")) path.setAttribute("d", outlines[path.classList[0]] ?? "");
    figure.querySelector("figcaption").textContent = getStack().names[getIndex()];
    slider.max = getStack().views.length - 1;
    slider.value = getIndex();
  };
}

for (const toggle of layerToggles) {
  toggle.addEventListener("change", () => {
    state.layers[toggle.dataset.layer] = toggle.checked;
    updatePage();
  });
}
document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  layerToggles.find(toggle => toggle.dataset.key === event.key.toLowerCase())?.click();
});
