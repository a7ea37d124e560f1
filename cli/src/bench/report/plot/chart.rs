//! Lines and axes, on a page.

use anyhow::Result;
use plotters::prelude::*;

use super::axis::Axis;

const PIXELS: (u32, u32) = (760, 440);
const TITLE: (&str, u32) = ("sans-serif", 22);
const TEXT: (&str, u32) = ("sans-serif", 15);
/// Colours that differ to every kind of colour vision.
const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
];
const GRID: RGBColor = RGBColor(225, 225, 225);

pub struct Line {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub x: Axis,
    pub y: Axis,
    /// The one that matters most comes first.
    pub lines: Vec<Line>,
    /// Whether it has a key, and a dot at each point.
    pub is_sweep: bool,
}

impl Chart {
    pub fn render(&self, title: &str, setting: &str) -> Result<String> {
        let mut svg = String::new();
        self.draw(SVGBackend::with_string(&mut svg, PIXELS), title, setting)?;
        Ok(svg)
    }

    fn draw(&self, backend: SVGBackend, title: &str, setting: &str) -> Result<()> {
        let page = backend.into_drawing_area();
        page.fill(&WHITE)?;
        let page = page.margin(8, 0, 0, 0).titled(title, TITLE)?;
        let page = page.titled(setting, TEXT)?;
        let mut chart = ChartBuilder::on(&page)
            .margin(14)
            .margin_top(28)
            .margin_right(36)
            .x_label_area_size(44)
            .y_label_area_size(68)
            .build_cartesian_2d(self.x.clone(), self.y.clone())?;
        (chart.configure_mesh())
            .bold_line_style(GRID)
            .label_style(TEXT)
            .x_desc(self.x.name)
            .y_desc(self.y.name)
            .draw()?;

        // Each lies under the one before, with larger dots, so that lines that coincide all show.
        for (place, line) in self.lines.iter().enumerate().rev() {
            let (colour, place) = (COLOURS[place], place as i32);
            let stroke = colour.stroke_width(2);
            chart.draw_series(LineSeries::new(line.points.clone(), stroke))?;
            if self.is_sweep && !line.points.is_empty() {
                let dot = |&point| Circle::new(point, 3 + place, colour.filled());
                chart.draw_series(line.points.iter().map(dot))?;
                // The key is above the chart, where it hides no point.
                let left = 82 + 110 * place;
                page.draw(&PathElement::new([(left, 12), (left + 20, 12)], stroke))?;
                page.draw(&Text::new(line.name, (left + 26, 6), TEXT))?;
            }
        }
        Ok(page.present()?)
    }
}
