//! Time and memory against size, for one loop.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::trials::{self, Results, Trial, fan_out};
use super::{CONTENDER, grouped};
use crate::bench::Figures;

/// From Okabe and Ito's palette, which people with any colour vision can tell apart.
const LINES: [(&str, RGBColor); 6] = [
    ("argo", RGBColor(213, 94, 0)),
    ("tuned-argo", RGBColor(230, 159, 0)),
    ("job", RGBColor(0, 158, 115)),
    ("floor", RGBColor(110, 110, 110)),
    ("tiphys", RGBColor(0, 114, 178)),
    ("simulated", RGBColor(86, 180, 233)),
];
const FONT: (&str, u32) = ("sans-serif", 16);

pub fn draw(results: &Results, file: &Path) -> Result<()> {
    let canvas = SVGBackend::new(file, (1000, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (left, right) = canvas.split_horizontally(500);
    panel(&left, results, "Seconds", SeriesLabelPosition::LowerRight, |run| Some(run.seconds))?;
    panel(&right, results, "Peak memory, MiB", SeriesLabelPosition::UpperRight, |run| {
        run.mebibytes(&CONTENDER)
    })?;
    Ok(canvas.present()?)
}

/// A run that was cut off is left out.
fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    results: &Results,
    title: &str,
    corner: SeriesLabelPosition,
    value: fn(&Figures) -> Option<f64>,
) -> Result<()> {
    let point = |trial: Trial| {
        Some((trial.pods as f64, results.median(trial, |run| if run.finished { value(run) } else { None })?))
    };
    let lines = LINES.map(|(contender, colour)| {
        let trials = trials::all().into_iter().filter(|trial| *trial == fan_out(contender, trial.pods));
        (fan_out(contender, 0).who(), colour, trials.filter_map(point).collect::<Vec<_>>())
    });
    let values = || lines.iter().flat_map(|(.., points)| points).map(|(_, value)| *value);
    let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    ensure!(high > 0.0, "there is nothing to plot yet");
    let decades = 10f64.powf(low.log10().floor())..10f64.powf(high.log10().ceil());

    let mut builder = ChartBuilder::on(area);
    builder.caption(title, ("sans-serif", 20)).margin(12).x_label_area_size(44).y_label_area_size(56);
    // Wider than the sizes, to leave room for the legend.
    let mut chart = builder.build_cartesian_2d((1e3..3e7).log_scale(), decades.log_scale())?;
    let label = |value: &f64| if *value < 1.0 { value.to_string() } else { grouped(value.round() as usize) };
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("Pods").x_labels(4).y_labels(6).label_style(FONT).max_light_lines(0);
    mesh.x_label_formatter(&label).y_label_formatter(&label).draw()?;
    for (who, colour, points) in lines.into_iter().filter(|(.., points)| !points.is_empty()) {
        let style = colour.filled().stroke_width(2);
        let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
        line.label(who).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(corner).label_font(FONT).background_style(WHITE.mix(0.85));
    Ok(legend.draw()?)
}
