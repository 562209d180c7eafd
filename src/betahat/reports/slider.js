// Every figure was computed from all the rows beforehand; this only shows those of one stop.
const chooser = document.getElementById("chooser");
if (chooser) {
  const { fields, rows } = JSON.parse(chooser.dataset.stops);
  const slider = document.getElementById("threshold");
  const point = document.getElementById("point");
  slider.addEventListener("input", () => {
    const value = (field) => rows[slider.valueAsNumber][fields.indexOf(field)];
    for (const slot of chooser.querySelectorAll("[data-show]")) {
      slot.textContent = value(slot.dataset.show);
    }
    slider.setAttribute("aria-valuetext", value("threshold"));
    point.setAttribute("cx", value("x"));
    point.setAttribute("cy", value("y"));
  });
}
