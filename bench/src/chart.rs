//! Draws the ratios against warm ssh as an SVG, which reads on a light or a dark page.

use std::fmt::Write;

const LEFT: f64 = 270.0;
const WIDTH: f64 = 400.0;
const ROW: usize = 28;

/// Each bar is a title, and ssh's time divided by ours.
pub fn draw(bars: &[(&str, f64)]) -> String {
    let (height, unit) = (ROW * bars.len() + 64, WIDTH / bars.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max));
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='730' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' rx='6' fill='#f6f8fa'/>\n\
         <text x='14' y='22' font-weight='bold'>Speed against warm OpenSSH, whose own is 1</text>\n"
    );
    for (index, (title, ratio)) in bars.iter().enumerate() {
        let (top, length, fill) = (38 + ROW * index, ratio * unit, if *ratio >= 1.0 { "#1f6feb" } else { "#bf8700" });
        let (middle, end) = (top + 14, LEFT + length.max(unit) + 6.0);
        _ = writeln!(svg, "<text x='{}' y='{middle}' text-anchor='end'>{title}</text>", LEFT - 8.0);
        _ = writeln!(svg, "<rect x='{LEFT}' y='{top}' width='{length:.1}' height='19' fill='{fill}'/>");
        _ = writeln!(svg, "<text x='{end:.1}' y='{middle}'>{ratio:.2}</text>");
    }
    let (one, bottom) = (LEFT + unit, height - 24);
    _ = writeln!(svg, "<path d='M{one:.1} 32V{bottom}' stroke='#24292f' stroke-dasharray='3'/>");
    _ = writeln!(svg, "<text x='{one:.1}' y='{}' text-anchor='middle'>ssh</text>\n</svg>", bottom + 14);
    svg
}
