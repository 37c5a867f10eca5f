//! Draws a plot as SVG. Its title and legend are the page's job, so no outside text gets in here.

use anyhow::Result;
use plotters::prelude::*;
use xroce_verify::report::Plot;

/// Okabe and Ito's colours, which people with any colour vision tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const INK: RGBColor = RGBColor(90, 98, 110);

pub fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

fn tick(value: &f64) -> String {
    format!("{value:.4e}").parse::<f64>().unwrap_or(*value).to_string()
}

/// A factor and a label that keep an axis's numbers short.
fn scale(label: &str, most: f64) -> (f64, String) {
    match () {
        () if label.ends_with("Gb/s") && most < 1.0 => (1e3, label.replace("Gb/s", "Mb/s")),
        () if label.ends_with("µs") && most >= 2e3 => (1e-3, label.replace("µs", "ms")),
        () => (1.0, label.into()),
    }
}

pub fn svg(plot: &Plot) -> Result<String> {
    let points = || plot.series.iter().flat_map(|series| &series.points);
    let top = |most: f64| if most > 0.0 { 1.05 * most } else { 1.0 };
    let (x, y) =
        (points().map(|it| it.0).fold(0.0, f64::max), points().map(|it| it.1).fold(0.0, f64::max));
    let ((factor, label), mut svg) = (scale(&plot.y, y), String::new());
    {
        let area = SVGBackend::with_string(&mut svg, (420, 250)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(20)
            .x_label_area_size(38)
            .y_label_area_size(58)
            .build_cartesian_2d(0.0..top(x), 0.0..top(factor * y))?;
        chart
            .configure_mesh()
            .x_labels(7)
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.15))
            .axis_style(INK)
            .label_style(("sans-serif", 14).into_font().color(&INK))
            .x_label_formatter(&tick)
            .y_label_formatter(&tick)
            .x_desc(&plot.x)
            .y_desc(label)
            .draw()?;
        // The first series goes on top.
        for (nth, series) in plot.series.iter().enumerate().rev() {
            let points = series.points.iter().map(|(x, y)| (x.max(0.0), factor * y));
            match series.dots {
                true => chart
                    .draw_series(points.map(|point| Circle::new(point, 3, colour(nth).filled())))?,
                false => chart.draw_series(LineSeries::new(points, colour(nth).stroke_width(2)))?,
            };
        }
        area.present()?;
    }
    Ok(svg)
}
