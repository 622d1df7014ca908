//! Speed against memory, and time to the first token against the prompt's length.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::engines::{Engine, Workload};
use crate::report::{DECODE, FOOTPRINT, PREFILL, Report};

/// The first chart is for the prompt that is nearest to this.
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

pub fn draw(report: &Report, folder: &Path) -> Result<()> {
    let prompts = report.cases().into_iter().filter_map(|case| match case.0 {
        Workload::Prompt(tokens) => Some((tokens, case)),
        Workload::Conversation(_) => None,
    });
    let prompts: Vec<_> = prompts.collect();
    let lengths = prompts.iter().map(|&(tokens, _)| tokens);
    let Some(typical) = lengths.min_by_key(|tokens| tokens.abs_diff(TYPICAL_TOKENS)) else {
        return Ok(());
    };
    let (mut by_memory, mut by_length) = (Lines::new(), Lines::new());
    for (tokens, case @ (_, engine)) in prompts {
        let wait = report.median(case, PREFILL).map(|speed| (tokens as f64, tokens as f64 / speed));
        by_length.entry(report.name(engine)).or_default().extend(wait);
        let name = match engine {
            Engine::Spillway(_) => "Spillway",
            Engine::LlamaResident => "llama.cpp, resident",
            Engine::LlamaHeld(_) => "llama.cpp, mapped",
            Engine::OnCard { llama: None, .. } => "Spillway",
            Engine::OnCard { .. } => "llama.cpp",
        };
        let speed = report.median(case, FOOTPRINT).zip(report.median(case, DECODE));
        by_memory.entry(name.into()).or_default().extend(speed.filter(|_| tokens == typical));
    }
    let title = format!("Decoding, with a prompt of {typical} tokens");
    chart(&folder.join("speed.svg"), [&title, "Footprint, GB", "Tokens a second"], &by_memory)?;
    let labels = ["Time to the first token", "Prompt tokens", "Seconds"];
    chart(&folder.join("first-token.svg"), labels, &by_length)
}

fn chart(path: &Path, [title, across, up]: [&str; 3], lines: &Lines) -> Result<()> {
    let (right, top) = (lines.values().flatten())
        .fold((1.0_f64, 1.0_f64), |(right, top), &(x, y)| (right.max(x), top.max(y)));
    let page = SVGBackend::new(path, (720, 420)).into_drawing_area();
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
    let drawn = lines.iter().filter(|(_, points)| !points.is_empty());
    for ((name, points), &colour) in drawn.zip(COLOURS.iter().cycle()) {
        let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2)).point_size(4);
        chart.draw_series(line)?.label(name).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font)
        .draw()?;
    Ok(page.present()?)
}
