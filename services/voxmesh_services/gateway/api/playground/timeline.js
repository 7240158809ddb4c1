// The timeline has one lane for each stage. Times are seconds on the page's clock.
const LANES = ["encoder", "thinker", "talker", "vocoder", "playback"];
const LEFT = 70, LANE = 28, TOP = 18;
export const now = () => performance.now() / 1000;

export class Timeline {
  bars = [];
  start = 0;
  firstAudio = null;

  // `totals` is the element that gives the timeline's totals as text.
  constructor(canvas, totals) {
    Object.assign(this, { canvas, totals });
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  // Bars of work that began while the turn's end was being confirmed are kept. A start of 0 empties the timeline.
  restart(start) {
    Object.assign(this, { start, firstAudio: null });
    this.bars = this.bars.filter((bar) => bar.lane !== "playback" && start && bar.end > start);
    this.draw();
  }

  add(lane, start, end) {
    this.bars.push({ lane, start, end });
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    const { canvas } = this, context = canvas.getContext("2d"), style = getComputedStyle(canvas);
    const color = (name) => style.getPropertyValue(`--${name}`);
    const width = canvas.clientWidth, bottom = TOP + LANES.length * LANE;
    canvas.width = width * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    const stageBars = this.bars.filter((bar) => bar.lane !== "playback" && this.start);
    const span = 1.1 * stageBars.reduce((most, bar) => Math.max(most, bar.end - this.start), 1);
    const x = (time) => LEFT + (Math.max(0, time - this.start) / span) * (width - LEFT);
    const tick = 2 ** Math.ceil(Math.log2(span / 5));
    for (let time = 0; time < 0.93 * span; time += tick) {
      context.fillStyle = color("line");
      context.fillRect(x(this.start + time), TOP, 1, bottom - TOP);
      context.fillStyle = color("dim");
      context.fillText(`${time} s`, x(this.start + time) - 4, bottom + 20);
    }
    LANES.forEach((lane, row) => {
      context.fillStyle = color(lane);
      context.fillText(lane, 0, TOP + row * LANE + 18);
      for (const bar of this.bars.filter((bar) => bar.lane === lane && this.start)) {
        context.fillRect(x(bar.start), TOP + row * LANE + 6, Math.max(1, x(bar.end) - x(bar.start) - 0.5), 16);
      }
    });
    if (this.firstAudio) {
      context.fillStyle = color("vocoder");
      context.fillRect(x(this.firstAudio), 0, 2, bottom);
      context.fillText("first audio", x(this.firstAudio) + (x(this.firstAudio) > width - 70 ? -66 : 6), 11);
    }
    this.totals.textContent = this.start ? this.describe() : "";
  }

  describe() {
    const milliseconds = (seconds) => `${Math.round(1000 * seconds)} ms`;
    const total = (lane) => this.bars.filter((bar) => bar.lane === lane).reduce((sum, bar) => sum + bar.end - bar.start, 0);
    const stages = LANES.slice(0, -1).map((lane) => `${lane} ${milliseconds(total(lane))}`);
    const first = this.firstAudio ? ` First audio at ${milliseconds(this.firstAudio - this.start)}.` : "";
    return `In all: ${stages.join(", ")}.${first}`;
  }
}
