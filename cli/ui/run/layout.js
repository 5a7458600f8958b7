// Where each stage stands in the graph, and the way that each edge takes.

/** In pixels. */
export const GAP = { x: 44, y: 14 };

/**
 * A stage is one column to the right of the last that it needs, and in the first free row from that one's.
 * @param {Stage[]} stages Each comes after those that it needs.
 */
export function arrange(stages) {
  /** @type {Map<string, Spot>} */
  const spots = new Map();
  const taken = new Set();
  for (const { id, needs } of stages) {
    const before = needs.flatMap((need) => spots.get(need) ?? []);
    const column = Math.max(0, ...before.map(({ column }) => column + 1));
    const beside = before.filter((spot) => spot.column === column - 1).map(({ row }) => row);
    let row = beside.length > 0 ? Math.min(...beside) : 0;
    while (taken.has(`${column} ${row}`)) row += 1;
    taken.add(`${column} ${row}`);
    spots.set(id, { column, row });
  }
  return spots;
}

/**
 * The top left corner of a stage.
 * @param {Spot} spot
 * @param {{width: number, height: number}} size That of each stage.
 */
export function corner({ column, row }, { width, height }) {
  return { x: column * (width + GAP.x), y: row * (height + GAP.y) };
}

/**
 * An SVG path with an arrowhead. One that passes over columns runs in the gap below a row, where it meets no stage.
 * @param {Spot} from
 * @param {Spot} to
 * @param {{width: number, height: number}} size
 */
export function route(from, to, size) {
  const [a, b] = [corner(from, size), corner(to, size)];
  const [x1, y1, x2, y2] = [a.x + size.width, a.y + size.height / 2, b.x - 1, b.y + size.height / 2];
  /** @type {(x: number, y: number, toX: number, toY: number) => string} */
  const bend = (x, y, toX, toY) => `C${(x + toX) / 2} ${y} ${(x + toX) / 2} ${toY} ${toX} ${toY}`;
  const [tip, head] = [x2 - 6, `H${x2} m-4 -3.5 l4 3.5 l-4 3.5`];
  if (to.column === from.column + 1) return `M${x1} ${y1} ${bend(x1, y1, tip, y2)} ${head}`;
  const [lane, left, right] = [Math.min(a.y, b.y) + size.height + GAP.y / 2, x1 + GAP.x, b.x - GAP.x];
  return `M${x1} ${y1} ${bend(x1, y1, left, lane)} H${right} ${bend(right, lane, tip, y2)} ${head}`;
}
