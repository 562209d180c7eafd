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
    point.ownerSVGElement.scrollIntoView({ block: "nearest" });
  });
}

// Phones draw no scroll bars, so say when a table or a plot is wider than its box.
for (const hint of document.querySelectorAll(".more")) {
  const box = hint.nextElementSibling;
  const update = () => {
    const beyond = box.scrollWidth - box.clientWidth;
    hint.hidden = beyond < 1;
    box.classList.toggle("cut", beyond - box.scrollLeft > 1);
    // Columns come to rest beside the rows' names, not half under them.
    box.style.scrollPaddingLeft = `${box.querySelector("th")?.offsetWidth ?? 0}px`;
  };
  new ResizeObserver(update).observe(box);
  box.addEventListener("scroll", update, { passive: true });
}
