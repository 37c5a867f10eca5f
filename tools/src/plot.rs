//! Draws a chart as SVG.

use std::fmt::Write;

use anyhow::Result;
use plotters::prelude::*;

use crate::html::{escaped, plain};

/// The series' colours. They differ in lightness as well as in hue, so that readers with any colour
/// vision tell them apart. The first few, which most charts use, are the furthest apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
    RGBColor(255, 176, 0),
    RGBColor(136, 204, 238),
    RGBColor(102, 51, 0),
    RGBColor(221, 204, 119),
];
const INK: RGBColor = RGBColor(90, 98, 110);

const WIDTH: u32 = 420;
/// About what a letter of a label takes.
const LETTER: u32 = 6;

#[derive(Clone, Debug, Default)]
pub struct Series {
    pub name: String,
    /// Whether its points stand alone, or else make a line.
    pub dots: bool,
    pub points: Vec<(f64, f64)>,
    /// At some x, the least and the most that y was.
    pub ranges: Vec<(f64, [f64; 2])>,
}

#[derive(Clone, Debug, Default)]
pub struct Chart {
    pub title: String,
    /// Each axis's label, with its unit.
    pub x: String,
    pub y: String,
    /// If there are any, x is a place among these names.
    pub categories: Vec<String>,
    /// Whether those run down the side, with a bar for each point.
    pub bars: bool,
    pub series: Vec<Series>,
}

impl Chart {
    pub fn new(title: &str, x: &str, y: &str) -> Self {
        Self { title: title.into(), x: x.into(), y: y.into(), ..Self::default() }
    }

    pub fn add(&mut self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> &mut Series {
        self.series.push_mut(Series {
            name: name.into(),
            points: points.into_iter().collect(),
            ..Series::default()
        })
    }

    pub fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.points.is_empty())
    }

    /// Each series that is drawn and has a name, with its colour in CSS.
    pub fn legend(&self) -> impl Iterator<Item = (&str, String)> {
        let named = self
            .series
            .iter()
            .enumerate()
            .filter(|(_, it)| !it.points.is_empty() && !it.name.is_empty());
        named.map(|(nth, series)| {
            let RGBColor(red, green, blue) = colour(nth);
            (&*series.name, format!("rgb({red}, {green}, {blue})"))
        })
    }

    fn margin(&self) -> u32 {
        let longest = self.categories.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        if self.bars { 16 + LETTER * longest.min(60) as u32 } else { 58 }
    }

    fn size(&self) -> (u32, u32) {
        let row = 10 + 9 * self.series.len() as u32;
        if self.bars {
            (WIDTH - 90 + self.margin(), 54 + row * self.categories.len() as u32)
        } else {
            (WIDTH, 250)
        }
    }
}

/// An axis's range, how many labels it has, what they say, and its own.
type Axis<'a> = (std::ops::Range<f64>, usize, &'a dyn Fn(&f64) -> String, String);

fn colour(series: usize) -> RGBColor {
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

/// The chart without its title and legend.
pub fn svg(chart: &Chart) -> Result<String> {
    let points = || chart.series.iter().flat_map(|series| &series.points);
    let highs = chart.series.iter().flat_map(|series| &series.ranges).map(|(_, [_, high])| *high);
    let (x, y) = (
        points().map(|it| it.0).fold(0.0, f64::max),
        points().map(|it| it.1).chain(highs).fold(0.0, f64::max),
    );
    let ((x_factor, x_label), (y_factor, y_label)) = (scale(&chart.x, x), scale(&chart.y, y));
    let (top, count) =
        (|most: f64| if most > 0.0 { 1.05 * most } else { 1.0 }, chart.categories.len());
    // Bars are listed from the top down.
    let flip = |x: f64| if chart.bars { count as f64 - 1.0 - x } else { x };
    let category = |at: &f64| {
        let name = chart
            .categories
            .get(flip(*at).round() as usize)
            .filter(|_| (at - at.round()).abs() < 0.01);
        name.map_or(String::new(), |name| plain(name))
    };
    let mut axes: [Axis<'_>; 2] = [
        if count > 0 {
            (-0.5..count as f64 - 0.5, count + 1, &category, x_label)
        } else {
            (0.0..top(x_factor * x), 7, &tick, x_label)
        },
        (0.0..top(y_factor * y), 6, &tick, y_label),
    ];
    axes.rotate_left(chart.bars.into());
    let ([across, up], mut svg) = (axes, String::new());
    {
        let area = SVGBackend::with_string(&mut svg, chart.size()).into_drawing_area();
        let mut plot = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(20)
            .x_label_area_size(38)
            .y_label_area_size(chart.margin())
            .build_cartesian_2d(across.0, up.0)?;
        plot.configure_mesh()
            .x_labels(across.1)
            .y_labels(up.1)
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.15))
            .axis_style(INK)
            .label_style(("sans-serif", 14).into_font().color(&INK))
            .x_label_formatter(across.2)
            .y_label_formatter(up.2)
            .x_desc(plain(&across.3))
            .y_desc(plain(&up.3))
            .draw()?;
        let width = 0.7 / chart.series.len() as f64;
        // The first series goes on top.
        for (nth, series) in chart.series.iter().enumerate().rev() {
            let (ink, middle) = (colour(nth), (nth as f64 + 0.5) * width - 0.35);
            let at = |x: f64, y: f64| {
                if chart.bars {
                    (y_factor * y, flip(x + middle))
                } else {
                    (x_factor * x.max(0.0), y_factor * y)
                }
            };
            let points = series.points.iter().map(|(x, y)| at(*x, *y));
            if chart.bars {
                let bar = |(length, row): (f64, f64)| {
                    Rectangle::new(
                        [(0.0, row - width / 2.0), (length, row + width / 2.0)],
                        ink.filled(),
                    )
                };
                plot.draw_series(points.clone().map(bar))?;
            } else if !series.dots {
                plot.draw_series(LineSeries::new(points.clone(), ink.stroke_width(2)))?;
            }
            if series.dots || (count > 0 && !chart.bars) {
                plot.draw_series(points.map(|point| Circle::new(point, 3, ink.filled())))?;
            }
            // A bar's range is drawn over it, and must show there.
            let over_bar = if ink == BLACK { INK } else { BLACK };
            let style = if chart.bars { over_bar } else { ink }.stroke_width(2);
            plot.draw_series(
                series
                    .ranges
                    .iter()
                    .map(|(x, range)| PathElement::new(range.map(|y| at(*x, y)), style)),
            )?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// The chart as a file of its own.
pub fn standalone(chart: &Chart) -> Result<String> {
    let ((width, height), mut legend, mut at) = (chart.size(), String::new(), (10, 38));
    for (name, colour) in chart.legend() {
        let length = 28 + (LETTER + 1) * name.chars().count() as u32;
        let (x, y) = if at.0 > 10 && at.0 + length > width { (10, at.1 + 16) } else { at };
        writeln!(
            legend,
            "<circle cx=\"{}\" cy=\"{}\" r=\"5\" fill=\"{colour}\"/><text x=\"{}\" y=\"{y}\">{}</text>",
            x + 5,
            y - 4,
            x + 14,
            escaped(name)
        )?;
        at = (x + length, y);
    }
    let top = if legend.is_empty() { 24 } else { at.1 + 4 };
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"10\" y=\"18\" font-weight=\"bold\">{}</text>\n\
         {legend}<g transform=\"translate(0 {top})\">\n{}</g>\n</svg>\n",
        top + height,
        escaped(&chart.title),
        svg(chart)?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    type Matrix = [[f64; 3]; 3];

    /// How linear RGB looks with each kind of colour vision, in Machado's model at full severity.
    const VISIONS: [(&str, Matrix); 4] = [
        ("ordinary vision", [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]),
        ("protanopia", [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]]),
        ("deuteranopia", [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]]),
        ("tritanopia", [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]]),
    ];
    /// From linear RGB to XYZ, relative to white.
    const TO_XYZ: Matrix = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]];

    fn transform(matrix: &Matrix, colour: [f64; 3]) -> [f64; 3] {
        matrix.map(|row| (0..3).map(|nth| row[nth] * colour[nth]).sum::<f64>().clamp(0.0, 1.0))
    }

    /// A colour in CIELAB, as it looks with this vision.
    fn lab(RGBColor(red, green, blue): RGBColor, vision: &Matrix) -> [f64; 3] {
        let linear = [red, green, blue].map(|byte| match f64::from(byte) / 255.0 {
            dark @ ..0.04045 => dark / 12.92,
            light => ((light + 0.055) / 1.055).powf(2.4),
        });
        let [x, y, z] = transform(&TO_XYZ, transform(vision, linear)).map(|value| match value {
            ..0.008856 => 7.787 * value + 16.0 / 116.0,
            _ => value.cbrt(),
        });
        [116.0 * y - 16.0, 500.0 * (x - y), 200.0 * (y - z)]
    }

    /// Asserts the least distance in CIELAB between any two colours, and from the white page.
    fn assert_apart(colours: &[RGBColor], least: f64) {
        for (name, vision) in &VISIONS {
            for (nth, one) in colours.iter().enumerate() {
                for other in colours[..nth].iter().chain([&WHITE]) {
                    let pairs = lab(*one, vision).into_iter().zip(lab(*other, vision));
                    let distance = pairs.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
                    assert!(distance >= least, "{one:?} is {distance:.0} from {other:?} in {name}");
                }
            }
        }
    }

    #[test]
    fn series_are_well_apart_with_any_colour_vision() {
        assert_apart(&COLOURS[..3], 50.0);
        assert_apart(&COLOURS, 24.0);
    }
}
