
// Both panes show the same relative level between lung apex and base, with the same zoom and pan.
const paneIds = ["before", "after"], scanSelectors = paneIds.map(id => document.getElementById(`choose-${id}`));
const paneRenderers = paneIds.map(id => createPane(id, {
  getStack: () => data[state[id]],
  getIndex: () => findNearestIndex(data[state[id]].levels, state.level),
  setIndex: index => state.level = data[state[id]].levels[index],
  getViewport: () => state.viewport,
}));
paneIds.forEach((id, index) => scanSelectors[index].addEventListener("change", event => {
  state[id] = event.target.selectedIndex;
  updatePage();
}));

const last = data.length - 1;
initViewer({before: last - 1, after: last, level: data[last].levels[data[last].start], viewport: createViewport()}, () => {
  for (const renderPane of paneRenderers) renderPane();
  paneIds.forEach((id, index) => scanSelectors[index].selectedIndex = state[id]);
});
