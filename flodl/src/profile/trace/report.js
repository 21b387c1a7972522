"use strict";
// Draws the timelines, which share one scale. Names come from users, so they are only ever painted or set as text.
const [GUTTER, AXIS, ROW, GAP] = [150, 22, 20, 8];
const sections = [...document.querySelectorAll(".timeline")];
const traces = sections.map((section) => JSON.parse(section.querySelector("script").textContent));
const duration = Math.max(...traces.map((trace) => trace.duration));
let [from, length] = [0, duration];

const allLabels = traces.flatMap((trace) => trace.labels);
const spanNames = [...new Set(allLabels.filter((l) => l.kind.endsWith("Span")).map((l) => l.name))];
for (const label of allLabels) {
  const shade = [...label.name].reduce((hash, c) => (hash * 31 + c.codePointAt(0)) % 997, 0) / 997;
  const span = `hsl(${[160, 265, 190, 320, 95, 230][spanNames.indexOf(label.name) % 6]} 42% 44%)`;
  label.colour = {
    Op: `hsl(215 12% ${42 + 14 * shade}%)`,
    Wait: "hsl(2 68% 52%)",
    Kernel: `hsl(${205 + 25 * shade} 72% ${40 + 16 * shade}%)`,
    Transfer: "hsl(30 88% 45%)",
    Memory: "hsl(45 60% 40%)",
  }[label.kind] ?? span;
}

function written(ns, step = ns / 100) {
  const [size, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  const decimals = Math.max(0, Math.min(9, -Math.floor(Math.log10(step / size))));
  return ns === 0 ? "0" : `${(ns / size).toFixed(decimals)} ${unit}`;
}

function show(start, span) {
  length = span;
  from = Math.max(0, Math.min(start, duration - length));
  drawAll();
}

function zoom(factor, around) {
  const span = Math.min(duration, Math.max(1000, length * factor));
  show(around - ((around - from) * span) / length, span);
}

// Returns the function that draws it.
function timeline(section, { labels, tracks }) {
  const [canvas, tip] = [section.querySelector("canvas"), section.querySelector(".tip")];
  const pen = canvas.getContext("2d");
  const rows = [];
  let height = AXIS;
  for (const track of tracks) {
    track.top = height;
    track.rows.forEach((bars, depth) => rows.push({ bars, top: height + GAP / 2 + depth * ROW }));
    height += track.rows.length * ROW + GAP;
  }

  const scale = () => (canvas.clientWidth - GUTTER) / length;
  const timeAt = (x) => from + (x - GUTTER) / scale();

  function drawFrame(width) {
    const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
    const rough = 110 / scale();
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let time = Math.ceil(from / step) * step; time < from + length; time += step) {
      const x = Math.round(GUTTER + (time - from) * scale());
      pen.fillStyle = colour("--line");
      pen.fillRect(x, 4, 1, height);
      pen.fillStyle = colour("--quiet");
      pen.fillText(written(time, step), x + 4, AXIS / 2);
    }
    tracks.forEach((track, at) => {
      const firstOnGpu = track.onGpu && !tracks[at - 1]?.onGpu;
      pen.fillStyle = colour(firstOnGpu ? "--quiet" : "--line");
      pen.fillRect(0, track.top, width, 1);
      pen.fillStyle = colour("--text");
      pen.fillText(track.title, 0, track.top + (GAP + ROW) / 2, GUTTER - 8);
    });
  }

  function drawRow({ bars, top }, width) {
    const perNs = scale();
    for (const [start, ns, place] of bars) {
      const left = Math.max(GUTTER, GUTTER + (start - from) * perNs);
      const right = Math.min(width, GUTTER + (start + ns - from) * perNs);
      if (left > width) break;
      if (right < GUTTER) continue;
      // A bar keeps its true width down to a faint hairline, so that gaps are not painted over.
      pen.fillStyle = labels[place].colour;
      pen.fillRect(left, top + 1, Math.max(0.3, right - left - (right - left > 6 ? 1 : 0)), ROW - 2);
      const room = Math.floor((right - left - 8) / 7.3);
      if (room >= 3) {
        const { name } = labels[place];
        pen.fillStyle = "#fff";
        pen.fillText(name.length > room ? `${name.slice(0, room - 1)}…` : name, left + 4, top + ROW / 2);
      }
    }
  }

  function draw() {
    const width = canvas.clientWidth;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    canvas.style.height = `${height}px`;
    if (width <= GUTTER) return;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    pen.font = "12px system-ui, sans-serif";
    drawFrame(width);
    pen.font = "12px ui-monospace, monospace";
    rows.forEach((row) => drawRow(row, width));
  }

  function describe({ offsetX: x, offsetY: y }) {
    const [time, slack] = [timeAt(x), 2 / scale()];
    const bars = x < GUTTER ? [] : rows.find(({ top }) => y >= top && y < top + ROW)?.bars ?? [];
    const near = (by) => bars.find(([start, ns]) => start - by <= time && time <= start + ns + by);
    const bar = near(0) ?? near(slack);
    tip.hidden = !bar;
    if (!bar) return;
    const { name, line } = labels[bar[2]];
    tip.textContent = [name.slice(0, 400), `${written(bar[1])}, at ${written(bar[0])}`, line ?? ""].join("\n").trim();
    tip.style.left = `${Math.max(0, Math.min(x + 24, canvas.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${canvas.offsetTop + y + 18}px`;
  }

  let grabbed = null;
  canvas.onpointerdown = (event) => {
    grabbed = timeAt(event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onlostpointercapture = () => (grabbed = null);
  canvas.onpointermove = (event) =>
    grabbed === null ? describe(event) : show(from + grabbed - timeAt(event.offsetX), length);
  canvas.onpointerleave = () => (tip.hidden = true);
  canvas.ondblclick = () => show(0, duration);
  canvas.onwheel = (event) => {
    event.preventDefault();
    zoom(1.002 ** event.deltaY, timeAt(Math.max(GUTTER, event.offsetX)));
  };
  canvas.onkeydown = ({ key }) => {
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[key];
    if (factor) zoom(factor, from + length / 2);
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (direction) show(from + (direction * length) / 4, length);
  };
  return draw;
}

const painters = sections.map((section, at) => timeline(section, traces[at]));
const drawAll = () => painters.forEach((draw) => draw());
addEventListener("resize", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
