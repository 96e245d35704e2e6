//! The chart of the README.
const LEFT: f64 = 130.0;
const PIXELS_A_TIME: f64 = 70.0;
/// A longer bar is cut off here, and its label tells the rest.
const LONGEST: f64 = 7.8;
const SERIES: [(&str, &str); 2] = [("stock publisher", "#336791"), ("packed stream", "#e08a1e")];

/// Each workload has its speed against the built-in worker, for each of `SERIES`.
pub fn svg<'a>(workloads: impl Iterator<Item = (&'a str, [f64; 2])>) -> String {
    let text = |x: f64, y: f64, more: &str, words: &str| format!("<text x='{x:.0}' y='{y}' {more}>{words}</text>\n");
    let mut body = text(10.0, 18.0, "", "Times as fast as CREATE SUBSCRIPTION:");
    let mut y = 32.0;
    for (at, (name, colour)) in SERIES.iter().enumerate() {
        body += &text(290.0 + 120.0 * at as f64, 18.0, &format!("fill='{colour}' font-weight='bold'"), name);
    }
    for (name, ratios) in workloads {
        body += &text(LEFT - 8.0, y + 16.0, "text-anchor='end'", name);
        for (ratio, (_, colour)) in ratios.into_iter().zip(SERIES) {
            let width = ratio.min(LONGEST) * PIXELS_A_TIME;
            body += &format!("<rect x='{LEFT}' y='{y}' width='{width:.0}' height='11' fill='{colour}'/>\n");
            body += &text(LEFT + width + 4.0, y + 10.0, "font-size='10'", &format!("{ratio:.1}"));
            y += 12.0;
        }
        y += 6.0;
    }
    let line = format!("<path d='M{} 28V{y}' stroke='black' stroke-dasharray='3'/>", LEFT + PIXELS_A_TIME);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{y}' font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n{body}{line}\n</svg>\n"
    )
}
