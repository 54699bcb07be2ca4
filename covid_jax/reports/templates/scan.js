
// The panes whose positions are the x and y of each pane's crosshair.
const crosshairPanes = {axial: ["sagittal", "coronal"], coronal: ["sagittal", "axial"], sagittal: ["coronal", "axial"]};
const paneIds = Object.keys(data);
const paneRenderers = paneIds.map(id => createPane(id, {
  getStack: () => data[id], getIndex: () => state[id].index, setIndex: index => state[id].index = index, getViewport: () => state[id].viewport,
  ...data.coronal && {
    getCrosshair: () => crosshairPanes[id].map(other => data[other].positions[state[other].index]),
    setCrosshair: point => crosshairPanes[id].forEach((other, axis) => state[other].index = findNearestIndex(data[other].positions, point[axis])),
  },
}));
const bars = [...document.querySelectorAll("#areas .bar")];

function openAxialView(index) {
  state.axial.index = index;
  updatePage();
  document.querySelector("#axial .frame").focus({preventScroll: true});
  document.getElementById("axial").scrollIntoView({block: "nearest"});
}

document.getElementById("areas")?.addEventListener("click", event => {
  const centres = bars.map(bar => bar.getBoundingClientRect()).map(box => box.left + box.width / 2);
  openAxialView(findNearestIndex(centres, event.clientX));
});
for (const link of document.querySelectorAll("[data-view-index]")) link.addEventListener("click", () => openAxialView(+link.dataset.viewIndex));

initViewer(Object.fromEntries(paneIds.map(id => [id, {index: data[id].start, viewport: createViewport()}])), () => {
  for (const renderPane of paneRenderers) renderPane();
  const bar = bars[state.axial.index];
  if (bar) document.getElementById("cursor").setAttribute("transform", `translate(${bar.x.baseVal.value + bar.width.baseVal.value / 2})`);
});
