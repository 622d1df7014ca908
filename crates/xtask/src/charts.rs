//! Speed against memory, and time to the first token against the prompt's length.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::prelude::*;

use crate::case::{Engine, Workload};
use crate::figures::Figure::{CardPeakBytes, Decode, FootprintBytes, Prefill};
use crate::figures::grouped;
use crate::results::{Results, Row};

const SPEED: &str = "speed.svg";
pub const NAMES: [&str; 2] = [SPEED, "first-token.svg"];

/// Where one prompt stands for all, it is the one that is nearest to this.
const TYPICAL_TOKENS: usize = 3000;

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Lines = BTreeMap<String, Vec<(f64, f64)>>;

pub fn typical_tokens<'a>(rows: impl Iterator<Item = &'a Row>) -> Option<usize> {
    rows.filter_map(prompt_tokens).min_by_key(|tokens| tokens.abs_diff(TYPICAL_TOKENS))
}

fn prompt_tokens(row: &Row) -> Option<usize> {
    let Workload::Prompt(tokens) = row.case.workload else { return None };
    Some(tokens)
}

pub fn description(name: &str) -> &str {
    match name {
        SPEED => "Decoding speed against memory",
        _ => "Time to the first token against the prompt's length",
    }
}

/// One of `NAMES` as SVG, for the model with the most prompts, if it has a point.
pub fn draw(name: &str, results: &Results) -> Result<Option<String>> {
    let prompts = results.rows().into_iter().filter(|(_, row)| prompt_tokens(row).is_some());
    let prompts: Vec<_> = prompts.map(|(_, row)| row).collect();
    let models = prompts.chunk_by(|a, b| a.case.model == b.case.model);
    let rows = models.max_by_key(|rows| rows.len()).unwrap_or_default();
    let Some(typical) = typical_tokens(rows.iter().copied()) else { return Ok(None) };
    let model = &rows[0].case.model;
    let speed = |row: &Row| {
        let bytes =
            row.median(row.case.engine.card_bytes.map_or(FootprintBytes, |_| CardPeakBytes))?;
        (prompt_tokens(row)? == typical).then_some((bytes / 1e9, row.median(Decode)?))
    };
    let wait = |row: &Row| {
        let tokens = prompt_tokens(row)? as f64;
        Some((tokens, tokens / row.median(Prefill)?))
    };
    if name == SPEED {
        let title = format!("{model}: decoding after {} tokens", grouped(typical as u64));
        chart([&title, "Footprint, GB", "Tokens a second"], &lines(rows, Engine::name, speed))
    } else {
        let title = format!("{model}: time to the first token");
        chart([&title, "Prompt tokens", "Seconds"], &lines(rows, Engine::to_string, wait))
    }
}

fn lines(
    rows: &[&Row],
    name: fn(&Engine) -> String,
    point: impl Fn(&Row) -> Option<(f64, f64)>,
) -> Lines {
    let mut lines = Lines::new();
    for (row, point) in rows.iter().filter_map(|row| Some((row, point(row)?))) {
        lines.entry(name(&row.case.engine).replace('`', "")).or_default().push(point);
    }
    lines
}

fn chart([title, across, up]: [&str; 3], lines: &Lines) -> Result<Option<String>> {
    if lines.is_empty() {
        return Ok(None);
    }
    let (right, top) = (lines.values().flatten())
        .fold((1.0_f64, 1.0_f64), |(right, top), &(x, y)| (right.max(x), top.max(y)));
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (720, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(title, ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..right * 1.05, 0.0..top * 1.4)?;
    let (font, plain) = (("sans-serif", 16), |value: &f64| format!("{}", *value as f32));
    (chart.configure_mesh().max_light_lines(0).x_desc(across).y_desc(up).label_style(font))
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .draw()?;
    for ((name, points), &colour) in lines.iter().zip(COLOURS.iter().cycle()) {
        let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2)).point_size(4);
        chart.draw_series(line)?.label(name).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font)
        .draw()?;
    page.present()?;
    drop(chart);
    drop(page);
    Ok(Some(svg))
}
