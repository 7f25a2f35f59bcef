//! Drawing delays with and without security, as a grid of line charts.

use std::path::Path;

use anyhow::Result;

use super::seeds::Spread;

const PANEL_WIDTH: f64 = 240.0;
const PANEL_HEIGHT: f64 = 215.0;
const LEGEND_HEIGHT: f64 = 30.0;
/// The edges of a chart within its panel.
const LEFT: f64 = 40.0;
const RIGHT: f64 = 228.0;
const TOP: f64 = 32.0;
const BOTTOM: f64 = 170.0;
/// The name and the colour of each line.
const LINES: [(&str, &str); 2] = [("No cryptography", "#6e7781"), ("Sealbus", "#1f6feb")];

/// One chart. Its points are evenly spaced, and each has a figure for each of [`LINES`].
pub struct Panel {
    pub title: &'static str,
    pub axis: String,
    pub points: Vec<(usize, [Spread; 2])>,
}

/// Draws the panels in rows of `columns`. Those of one column share a scale.
pub fn draw(file: &Path, panels: &[Panel], columns: usize) -> Result<()> {
    let mut body = String::from("<text x='8' y='20'>Mean delay in ms, with the range over the seeds</text>\n");
    for ((name, colour), x) in LINES.into_iter().zip([430, 590]) {
        body += &format!(
            "<path d='M{x} 16h24' stroke='{colour}' stroke-width='2'/><text x='{}' y='20'>{name}</text>\n",
            x + 30
        );
    }
    for (place, panel) in panels.iter().enumerate() {
        let (row, column) = (place / columns, place % columns);
        let in_column = panels.iter().skip(column).step_by(columns).flat_map(|panel| &panel.points);
        let most = in_column.flat_map(|(_, both)| both).map(|spread| spread.most).fold(0.0, f64::max);
        let (x, y) = (column as f64 * PANEL_WIDTH, LEGEND_HEIGHT + row as f64 * PANEL_HEIGHT);
        body += &format!("<g transform='translate({x} {y})' text-anchor='middle'>\n{}</g>\n", chart(panel, most));
    }
    let (width, height) =
        (columns as f64 * PANEL_WIDTH, LEGEND_HEIGHT + panels.len().div_ceil(columns) as f64 * PANEL_HEIGHT);
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    );
    Ok(std::fs::write(file, svg)?)
}

fn chart(Panel { title, axis, points }: &Panel, most: f64) -> String {
    let round_steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let step = round_steps.into_iter().find(|step| 5.0 * step >= most).unwrap_or(most);
    let (steps, middle) = ((most / step).ceil(), LEFT.midpoint(RIGHT));
    let x = |place: usize| LEFT + (RIGHT - LEFT) * (place as f64 + 0.5) / points.len() as f64;
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * value / (steps * step);
    let mut svg = format!(
        "<text x='{middle}' y='{}' font-weight='bold'>{title}</text><text x='{middle}' y='{}'>{axis}</text>\n",
        TOP - 12.0,
        BOTTOM + 33.0
    );
    for value in (0..=steps as u32).map(|count| f64::from(count) * step) {
        svg += &format!(
            "<path d='M{LEFT} {:.1}H{RIGHT}' stroke='#d0d7de'/>\
             <text x='{}' y='{:.1}' text-anchor='end'>{value}</text>\n",
            y(value),
            LEFT - 4.0,
            y(value) + 4.0
        );
    }
    for (place, (label, _)) in points.iter().enumerate() {
        svg += &format!("<text x='{:.1}' y='{}'>{label}</text>", x(place), BOTTOM + 16.0);
    }
    for (line, (_, colour)) in LINES.into_iter().enumerate() {
        let (mut means, mut ranges) = (String::new(), String::new());
        for (place, (_, both)) in points.iter().enumerate() {
            let Spread { mean, least, most } = both[line];
            means += &format!("{:.1},{:.1} ", x(place), y(mean));
            ranges += &format!("M{:.1} {:.1}V{:.1}", x(place), y(least), y(most));
        }
        svg += &format!(
            "\n<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>\
             <path d='{ranges}' stroke='{colour}'/>",
            means.trim_end()
        );
    }
    svg + "\n"
}
