// One lane for each stage. Times are seconds on the page's clock.
const LANES = ["encoder", "thinker", "talker", "vocoder", "playback"];
const LEFT = 70, LANE = 32;
export const now = () => performance.now() / 1000;

export class Timeline {
  bars = [];
  start = 0;
  firstAudio = null;

  constructor(canvas) {
    this.canvas = canvas;
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  // Work that began while the turn's end was being confirmed stays.
  restart(start) {
    Object.assign(this, { start, firstAudio: null });
    this.bars = this.bars.filter((bar) => bar.lane !== "playback" && bar.end > start);
    this.draw();
  }

  add(lane, start, end) {
    this.bars.push({ lane, start, end });
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    const { canvas } = this, pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
    const color = (name) => style.getPropertyValue(`--${name}`);
    const width = canvas.clientWidth, bottom = LANES.length * LANE;
    canvas.width = width * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const worked = this.bars.filter((bar) => bar.lane !== "playback" && this.start);
    const span = 1.1 * worked.reduce((most, bar) => Math.max(most, bar.end - this.start), 1);
    const x = (time) => LEFT + (Math.max(0, time - this.start) / span) * (width - LEFT);
    const tick = 2 ** Math.ceil(Math.log2(span / 5));
    for (let time = 0; time < 0.93 * span; time += tick) {
      pen.fillStyle = color("line");
      pen.fillRect(x(this.start + time), 0, 1, bottom);
      pen.fillStyle = color("dim");
      pen.fillText(`${time} s`, x(this.start + time) - 4, bottom + 20);
    }
    LANES.forEach((lane, row) => {
      pen.fillStyle = color(lane);
      pen.fillText(lane, 0, row * LANE + 20);
      for (const bar of this.bars.filter((bar) => bar.lane === lane && this.start)) {
        pen.fillRect(x(bar.start), row * LANE + 8, Math.max(1, x(bar.end) - x(bar.start) - 0.5), 16);
      }
    });
    if (this.firstAudio) {
      pen.fillStyle = color("vocoder");
      pen.fillRect(x(this.firstAudio), 0, 2, bottom);
    }
  }
}
