// Places a directed graph in columns, from left to right. Boxes take the even columns. Each link has a place of its own
// in every column that it crosses, the first of them for its label, so that no line runs through a box or a label.

/** @typedef {{width: number, height: number, x?: number, y?: number}} Place x and y are its middle */

const GAP_Y = 14, MARGIN = 16, ROUNDS = 12;

/**
 * Sets x and y of each box and label. A link gets `through`, its places from left to right, and `backwards` if it points to the left.
 * @param {Place[]} boxes those that come first go to the left in a cycle
 * @param {{from: Place, to: Place, label: Place, through?: Place[], backwards?: boolean}[]} links none from a box to itself
 * @returns {{width: number, height: number}}
 */
export function layOut(boxes, links) {
  const rank = ranks(boxes, links), columns = [], neighbours = new Map();
  const put = (place, column) => ((columns[column] ??= []).push(place), neighbours.set(place, []), place);
  boxes.forEach((box) => put(box, 2 * rank.get(box)));
  for (const link of links) {
    const [left, right] = (link.backwards = rank.get(link.from) > rank.get(link.to)) ? [link.to, link.from] : [link.from, link.to];
    const between = Array.from({ length: 2 * (rank.get(right) - rank.get(left)) - 1 }, (_, i) => put(i ? { width: 0, height: 6 } : link.label, 2 * rank.get(left) + 1 + i));
    link.through = [left, ...between, right];
    link.through.slice(1).forEach((place, i) => (neighbours.get(place).push(link.through[i]), neighbours.get(link.through[i]).push(place)));
  }

  const gap = columns.length > 5 ? 32 : 64;
  let width = MARGIN - gap;
  for (const column of columns) {
    const widest = Math.max(...column.map((place) => place.width));
    column.forEach((place) => Object.assign(place, { x: width + gap + widest / 2, y: 0, span: widest }));
    width += gap + widest;
    spread(column);
  }
  for (let round = 0; round <= ROUNDS; round++) {
    for (const column of round % 2 ? columns.toReversed() : columns) {
      for (const place of column) {
        // The first rounds look one way only, which untangles the lines. The last keeps a long line level.
        const all = neighbours.get(place), behind = all.filter(({ x }) => x < place.x == (round % 2 == 0));
        const near = (round < ROUNDS / 2 || (round == ROUNDS && !place.width)) && behind.length ? behind : all;
        if (near.length) place.y = near.reduce((sum, { y }) => sum + y, 0) / near.length;
      }
      spread(column.sort((a, b) => a.y - b.y));
    }
  }
  const places = columns.flat(), top = Math.min(...places.map(({ y, height }) => y - height / 2));
  places.forEach((place) => (place.y += MARGIN - top));
  return { width: width + MARGIN, height: Math.max(...places.map(({ y, height }) => y + height / 2)) + MARGIN };
}

/** Gives each box the length of the longest path to it, with the links that close a cycle turned round. */
function ranks(boxes, links) {
  const order = [], seen = new Set();
  function visit(box) {
    if (seen.has(box)) return;
    seen.add(box);
    links.filter(({ from }) => from == box).forEach(({ to }) => visit(to));
    order.unshift(box);
  }
  boxes.forEach(visit);
  const rank = new Map();
  for (const box of order) {
    const earlier = links.flatMap(({ from, to }) => (to == box ? [from] : from == box ? [to] : [])).filter((other) => rank.has(other));
    rank.set(box, Math.max(-1, ...earlier.map((other) => rank.get(other))) + 1);
  }
  return rank;
}

/** Moves the places of a column apart, in their order, and as little as it takes. */
function spread(column) {
  const runs = [];
  let depth = 0;
  const depths = column.map(({ height }) => (depth += height + GAP_Y) - height / 2);
  column.forEach(({ y }, i) => {
    let run = { sum: y - depths[i], count: 1 };
    while (runs.length && runs.at(-1).sum / runs.at(-1).count > run.sum / run.count) {
      const { sum, count } = runs.pop();
      run = { sum: sum + run.sum, count: count + run.count };
    }
    runs.push(run);
  });
  runs.flatMap(({ sum, count }) => Array(count).fill(sum / count)).forEach((shift, i) => (column[i].y = shift + depths[i]));
}
