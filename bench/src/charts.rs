//! One SVG for each table of the report: time and wire bytes, as bars.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::{Figure, Measured};

const ROW: i32 = 17;
const TOP: i32 = 52;
const LABELS: i32 = 220;
const PANEL: i32 = 320;
const BAR: f64 = 250.0;

fn color(peer: &str) -> RGBColor {
    match peer {
        "floor" => RGBColor(170, 170, 170),
        _ if peer.starts_with("pgmi") => RGBColor(0, 114, 178),
        _ => RGBColor(230, 159, 0),
    }
}

fn label(
    area: &DrawingArea<SVGBackend, Shift>,
    text: &str,
    at: (i32, i32),
    size: i32,
) -> Result<()> {
    Ok(area.draw(&Text::new(text, at, ("sans-serif", size)))?)
}

pub fn draw(table: &[&Measured], dir: &Path) -> Result<()> {
    let (scenario, link) = (&table[0].scenario, &table[0].link);
    let groups: Vec<&[&Measured]> = table.chunk_by(|a, b| a.is_beside(b)).collect();
    let height = TOP + ROW * table.len() as i32 + ROW / 2 * groups.len() as i32;
    let path = dir.join(format!("{scenario}-{link}.svg"));
    let area =
        SVGBackend::new(&path, ((LABELS + 2 * PANEL) as u32, height as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    label(&area, &format!("{scenario} on {link}; shorter is better"), (8, 8), 19)?;
    type Reading = fn(&Measured) -> Option<f64>;
    let panels: [(&str, Reading); 2] = [
        ("seconds", |r| r.median(Figure::Seconds)),
        ("wire bytes per row", |r| r.per_row(Figure::WireBytes)),
    ];
    for ((title, read), left) in panels.into_iter().zip([LABELS, LABELS + PANEL]) {
        label(&area, title, (left, TOP - ROW - 2), 15)?;
        let longest =
            table.iter().filter_map(|result| read(result)).fold(f64::MIN_POSITIVE, f64::max);
        let mut top = TOP;
        for group in &groups {
            if left == LABELS {
                label(&area, &group[0].workload, (8, top + 2), 15)?;
            }
            for result in *group {
                if left == LABELS {
                    label(&area, &result.peer, (LABELS - 90, top + 2), 15)?;
                }
                if let Some(value) = read(result) {
                    let right = left + ((value / longest * BAR) as i32).max(1);
                    area.draw(&Rectangle::new(
                        [(left, top), (right, top + ROW - 3)],
                        color(&result.peer).filled(),
                    ))?;
                    let digits = if value < 0.1 { 4 } else { 2 };
                    label(&area, &format!("{value:.digits$}"), (right + 5, top + 2), 15)?;
                }
                top += ROW;
            }
            top += ROW / 2;
        }
    }
    Ok(area.present()?)
}
