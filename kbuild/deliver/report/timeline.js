"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const column = (name, Type) =>
  new Type(Uint8Array.from(atob(data[name]), (c) => c.charCodeAt(0)).buffer);
const sm = column("sm", Uint16Array), slot = column("slot", Uint16Array);
const start = column("start", Float64Array), end = column("end", Float64Array);
const launch = column("launch", Uint32Array), block = column("block", Uint32Array);
const kernel = launch.map((index) => data.launches[index][0]);

// The first kernels get Okabe and Ito's colours, which colour-blind readers can tell apart.
// Any others get a hash of their index.
const palette = [0x0072b2, 0xe69f00, 0x009e73, 0xcc79a7, 0x56b4e9, 0xd55e00, 0x8c8200];
const colours = data.kernels.map((_, i) => palette[i] ?? (Math.imul(i, 0x9e3779b1) >>> 8) & 0xbfbfbf);
const canvas = document.querySelector("canvas"), tip = document.getElementById("tip");
data.kernels.forEach((name, i) => {
  const entry = document.createElement("span"), swatch = document.createElement("i");
  swatch.style.background = "#" + colours[i].toString(16).padStart(6, "0");
  entry.append(swatch, name);
  document.getElementById("help").before(entry);
});

// A lane is one SM on the chart. Each of its rows is one block slot, and holds the indices of the
// first and last block that ran there.
const lanes = Array.from({ length: data.sms }, () => []);
let span = 1;
for (let i = 0; i < sm.length; i++) {
  const rows = lanes[sm[i]];
  rows[slot[i]] ??= { first: i };
  rows[slot[i]].last = i;
  span = Math.max(span, end[i]);
}

// Every lane has as many rows as the fullest, so that a bar's height means the same everywhere.
const depth = Math.max(1, ...lanes.map((rows) => rows.length));
const margin = { left: 56, top: 22 };
const whole = () => ({ from: 0, time: span, lane: 0, lanes: data.sms });
let view = whole();
const plot = () => ({ width: canvas.clientWidth - margin.left, height: canvas.clientHeight - margin.top });

// Format a time in a unit that shows differences as small as `step`.
function duration(ns, step = ns / 100) {
  const format = (value, unit) => `${Number(value.toFixed(3))} ${unit}`;
  if (step >= 1e5) return format(ns / 1e6, "ms");
  if (step >= 10 || ns >= 1e4) return format(ns / 1e3, "µs");
  return format(ns, "ns");
}

// Return the first block of a row, from `low` on, that ends at or after `time`.
function firstEnding(row, time, low = row.first) {
  for (let high = row.last + 1; low < high; ) {
    const middle = (low + high) >> 1;
    if (end[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Pixels are set directly, and a block that would add none is skipped, so the work of a frame is
// bounded by the size of the window.
function paint(width, height) {
  const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer);
  const packed = colours.map((c) => 0xff000000 | ((c & 255) << 16) | (c & 0xff00) | (c >> 16));
  const scale = width / view.time, laneHeight = height / view.lanes;
  const last = Math.min(data.sms, view.lane + view.lanes);
  for (let lane = Math.floor(view.lane); lane < last; lane++) {
    const top = Math.round((lane - view.lane) * laneHeight), rows = lanes[lane];
    const laneGap = laneHeight >= 4 ? 1 : 0;
    const room = Math.max(1, Math.round((lane + 1 - view.lane) * laneHeight) - top - laneGap);
    pixels.fill(0xfff6f2f0, Math.max(top, 0) * width, Math.max(top + room, 0) * width);
    // Where rows must share a line of pixels, the lower slots are on top.
    for (let index = rows.length - 1; index >= 0; index--) {
      const row = rows[index], upper = top + Math.floor((index * room) / depth);
      const lower = Math.max(upper + 1, top + Math.floor(((index + 1) * room) / depth));
      const rowGap = lower - upper >= 6 ? 1 : 0;
      const y0 = Math.max(upper, 0), y1 = Math.min(lower - rowGap, height);
      for (let i = firstEnding(row, view.from); i <= row.last; ) {
        const x0 = Math.max(0, Math.floor((start[i] - view.from) * scale));
        if (x0 >= width) break;
        const x1 = Math.min(width, Math.max(x0 + 1, Math.round((end[i] - view.from) * scale)));
        const hasGap = x1 - x0 >= 6 && x1 < width;
        const edge = hasGap ? x1 - 1 : x1;
        for (let y = y0; y < y1; y++) pixels.fill(packed[kernel[i]], y * width + x0, y * width + edge);
        i = firstEnding(row, view.from + x1 / scale, i + 1);
      }
    }
  }
  return image;
}

function draw() {
  const ratio = devicePixelRatio, { width, height } = plot(), context = canvas.getContext("2d");
  if (width < 1 || height < 1) return;
  canvas.width = Math.round(canvas.clientWidth * ratio);
  canvas.height = Math.round(canvas.clientHeight * ratio);
  const image = paint(Math.ceil(width * ratio), Math.ceil(height * ratio));
  context.putImageData(image, margin.left * ratio, margin.top * ratio);
  context.scale(ratio, ratio);
  context.font = "11px system-ui, sans-serif";
  context.fillStyle = "#566074";
  const rough = (view.time * 110) / width, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(1, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  for (let time = Math.ceil(view.from / step) * step; time <= view.from + view.time; time += step) {
    const x = margin.left + ((time - view.from) * width) / view.time;
    context.fillRect(x, margin.top - 14, 1, 14);
    context.fillText(duration(time, step), x + 4, margin.top - 6);
  }
  context.textBaseline = "middle";
  const laneHeight = height / view.lanes;
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(16 / laneHeight)));
  for (let lane = Math.ceil(view.lane / every) * every; lane < view.lane + view.lanes; lane += every)
    context.fillText(`SM ${lane}`, 0, margin.top + (lane + 0.5 - view.lane) * laneHeight);
}

let isDrawPending = false;
function show(next) {
  const clamp = (value, most) => Math.max(0, Math.min(value, most));
  view = { ...next, from: clamp(next.from, span - next.time), lane: clamp(next.lane, data.sms - next.lanes) };
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    draw();
  });
}

// Return how far across and down the plot the pointer is, each from 0 to 1.
const place = (event) => [
  (event.offsetX - margin.left) / plot().width,
  (event.offsetY - margin.top) / plot().height,
];

function hover(event) {
  const [x, y] = place(event), at = view.lane + y * view.lanes;
  const rows = (x >= 0 && y >= 0 && lanes[Math.floor(at)]) || [];
  const row = rows[Math.floor((at % 1) * depth)];
  const time = view.from + x * view.time, slack = view.time / plot().width;
  let i = row ? firstEnding(row, time) : -1;
  if (row && (i > row.last || start[i] > time)) i = firstEnding(row, time - slack);
  tip.hidden = !row || i > row.last || start[i] > time + slack;
  if (tip.hidden) return;
  tip.textContent =
    `${data.kernels[kernel[i]]}\nlaunch ${data.launches[launch[i]][1] + 1}, block ${block[i]}, ` +
    `SM ${sm[i]}\nfrom ${duration(start[i])}, for ${duration(end[i] - start[i])}`;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [x, y] = place(event), turn = (event.deltaY || event.deltaX) * (event.deltaMode ? 30 : 1);
  const factor = Math.exp(turn / 400);
  if (event.shiftKey) {
    const count = Math.min(data.sms, Math.max(1, view.lanes * factor));
    show({ ...view, lanes: count, lane: view.lane + y * (view.lanes - count) });
  } else {
    const time = Math.min(span, Math.max(50, view.time * factor));
    show({ ...view, time, from: view.from + x * (view.time - time) });
  }
  tip.hidden = true;
}, { passive: false });

let dragStart = null;
canvas.addEventListener("pointerdown", (event) => {
  dragStart = { place: place(event), view };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!dragStart) return hover(event);
  const [x, y] = place(event), startView = dragStart.view;
  show({
    ...startView,
    from: startView.from - (x - dragStart.place[0]) * startView.time,
    lane: startView.lane - (y - dragStart.place[1]) * startView.lanes,
  });
  tip.hidden = true;
});
for (const name of ["pointerup", "pointercancel"]) canvas.addEventListener(name, () => (dragStart = null));
canvas.addEventListener("pointerleave", () => (tip.hidden = true));
canvas.addEventListener("dblclick", () => show(whole()));
addEventListener("resize", () => show(view));
draw();
