//! The results of comparisons: as text, as JSON and as plots.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

const PLOT_WIDTH: f64 = 720.0;
const LABEL_WIDTH: f64 = 190.0;
const VALUE_WIDTH: f64 = 90.0;
const LINE_HEIGHT: f64 = 19.0;

/// The results of one workload: a figure for each system, and the checks on them.
#[derive(Serialize)]
pub struct Row {
    pub work: String,
    pub unit: &'static str,
    pub figures: Vec<Figure>,
    pub checks: Vec<Check>,
}

/// The median and range of one system's samples.
#[derive(Serialize)]
pub struct Figure {
    pub system: String,
    pub median: f64,
    least: f64,
    most: f64,
}

/// A measured value, and whether it meets its target.
#[derive(Serialize)]
pub struct Check {
    what: String,
    value: f64,
    target: String,
    pub is_met: bool,
}

impl Figure {
    pub fn new(system: &str, mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let (median, least, most) = (samples[samples.len() / 2], samples[0], samples[samples.len() - 1]);
        Self { system: system.into(), median, least, most }
    }
}

impl Check {
    pub fn at_least(what: impl Into<String>, value: f64, bound: f64) -> Self {
        Self { what: what.into(), value, target: format!("at least {bound:.2}"), is_met: value >= bound }
    }

    pub fn at_most(what: impl Into<String>, value: f64, bound: f64) -> Self {
        Self { what: what.into(), value, target: format!("at most {bound:.2}"), is_met: value <= bound }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  {:<32}{:>10.0} ({:.0} to {:.0})", self.system, self.median, self.least, self.most)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, in {}:", self.work, self.unit)?;
        self.figures.iter().try_for_each(|figure| writeln!(f, "{figure}"))?;
        self.checks.iter().try_for_each(|Check { what, value, target, is_met }| {
            writeln!(f, "  {what}: {value:.2} (target: {target}){}", if *is_met { "" } else { " MISSED" })
        })
    }
}

/// Prints the median and the range, and returns the median.
pub fn summarise(name: &str, rates: Vec<f64>) -> f64 {
    let figure = Figure::new(name, rates);
    println!("{figure}");
    figure.median
}

/// Draws medians as bars with their ranges, each row on its own scale. It omits `left_out`, which would dwarf the
/// others.
pub fn plot(file: &Path, rows: &[Row], left_out: &str) -> Result<()> {
    let (mut body, mut y) = (String::new(), 0.0);
    for row in rows {
        y += 1.5 * LINE_HEIGHT;
        body += &format!("<text x='8' y='{y}' font-weight='bold'>{}, in {}</text>\n", row.work, row.unit);
        let shown = || row.figures.iter().filter(|figure| figure.system != left_out);
        let scale = (PLOT_WIDTH - LABEL_WIDTH - VALUE_WIDTH) / shown().map(|figure| figure.most).fold(0.0, f64::max);
        for Figure { system, median, least, most } in shown() {
            y += LINE_HEIGHT;
            let colour = if system.starts_with("Sealbus") { "#1f6feb" } else { "#afb8c1" };
            let ([least, most], top, middle) = ([least, most].map(|end| LABEL_WIDTH + end * scale), y - 12.0, y - 4.5);
            body += &format!(
                "<text x='8' y='{y}'>{system}</text>\
                 <rect x='{LABEL_WIDTH}' y='{top}' width='{:.1}' height='15' fill='{colour}'/>\
                 <path d='M{least:.1} {middle}H{most:.1}' stroke='#24292f'/><text x='{:.1}' y='{y}'>{}</text>\n",
                median * scale,
                most + 6.0,
                brief(*median),
            );
        }
    }
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{PLOT_WIDTH}' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + LINE_HEIGHT
    );
    Ok(std::fs::write(file, svg)?)
}

fn brief(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2} million", value / 1e6),
        1e3.. => format!("{},{:03}", value as u64 / 1000, value as u64 % 1000),
        _ => format!("{value:.0}"),
    }
}
