//! Results as tables in Markdown: the median of each figure, its ratios, and its source.

use std::fmt::Write;

use crate::case::{Case, Engine, Program, Workload};
use crate::figures::Figure::{self, *};
use crate::measure::ADDED_TOKENS;
use crate::results::{Results, Row, Series};

/// Marks a ratio of two figures that were not measured in one benchmark.
const APART: &str = "†";

pub struct Table {
    /// In the manual's markers.
    pub name: &'static str,
    pub wants: fn(&Row) -> bool,
    /// Of the workload's size.
    pub heading: &'static str,
    pub columns: &'static [(&'static str, Column)],
}

#[derive(Clone, Copy)]
pub enum Column {
    Plain(Figure),
    /// The mean of the parts, of a figure that is the sum of so many.
    Mean(Figure, usize),
    /// With its ratio to the faster llama.cpp's, in brackets.
    Compared(Figure),
    /// Only the ratios of these figures to a peer's.
    Ratios(&'static [Figure], Peer),
    /// A peer's figure.
    Of(Peer, Figure),
}

#[derive(Clone, Copy)]
pub enum Peer {
    /// llama.cpp and ik_llama.cpp: resident or, on a card, with each setting that kept to the same budget.
    Llama,
    Baseline,
    Cuda,
    /// `spillway bench`, for the server.
    Bench,
}

use Column::*;

const SPEEDS: &[Figure] = &[Prefill, Decode];
const TURNS: &[Figure] = &[FirstTurnSeconds, LaterTurnsSeconds];

pub const TABLES: &[Table] = &[
    Table {
        name: "prompts",
        wants: |row| matches!(row.case.workload, Workload::Prompt(_)),
        heading: "Prompt",
        columns: &[
            ("Prefill", Compared(Prefill)),
            ("Decode", Compared(Decode)),
            ("Both, to the baseline", Ratios(SPEEDS, Peer::Baseline)),
            ("Both, to `cuda`", Ratios(SPEEDS, Peer::Cuda)),
            ("Misses", Plain(Misses)),
            ("Card peak", Plain(CardPeakBytes)),
            ("Footprint", Plain(FootprintBytes)),
        ],
    },
    Table {
        name: "phases",
        wants: |row| row.median(DenseMs).is_some(),
        heading: "Prompt",
        columns: &[
            ("Dense", Plain(DenseMs)),
            ("Experts", Plain(ExpertsMs)),
            ("Disk wait", Plain(DiskWaitMs)),
            ("Head", Plain(HeadMs)),
            ("Routing", Plain(RoutingMs)),
            ("Recurrence", Plain(RecurrenceMs)),
            ("Attention", Plain(AttentionMs)),
            ("Of arithmetic", Plain(OfArithmetic)),
            ("Of memory", Plain(OfMemory)),
            ("Of the disk", Plain(OfDisk)),
        ],
    },
    Table {
        name: "served",
        wants: |row| matches!(row.case.workload, Workload::Served(_)),
        heading: "Prompt",
        columns: &[
            ("`serve`'s decode, to `bench`'s", Ratios(&[Decode], Peer::Bench)),
            ("Misses in `serve`", Plain(Misses)),
            ("In `bench`", Of(Peer::Bench, Misses)),
        ],
    },
    Table {
        name: "conversation",
        wants: |row| matches!(row.case.workload, Workload::Conversation(_)),
        heading: "First prompt",
        columns: &[
            ("First turn", Compared(FirstTurnSeconds)),
            ("Nine more", Compared(LaterTurnsSeconds)),
            ("Each of those", Mean(LaterTurnsSeconds, ADDED_TOKENS.len())),
            ("Both, to the baseline", Ratios(TURNS, Peer::Baseline)),
            ("Card peak", Plain(CardPeakBytes)),
            ("Footprint", Plain(FootprintBytes)),
        ],
    },
    Table {
        name: "streams",
        wants: |row| matches!(row.case.workload, Workload::Streams(_)),
        heading: "Streams",
        columns: &[("Total speed, to one stream's", Plain(StreamsGain))],
    },
    Table {
        name: "drafts",
        wants: |row| matches!(row.case.workload, Workload::Drafts(_)),
        heading: "Drafts",
        columns: &[
            ("Verifying, to a plain step", Plain(VerifyingSteps)),
            ("Break-even", Plain(BreakEven)),
        ],
    },
    Table {
        name: "pressure",
        wants: |row| matches!(row.case.workload, Workload::Pressure(_)),
        heading: "Left free",
        columns: &[
            ("Resident before", Plain(BeforeBytes)),
            ("Under pressure", Plain(PressedBytes)),
            ("After", Plain(AfterBytes)),
            ("Until it may grow", Plain(RegrowSeconds)),
        ],
    },
];

/// A row, with all that it may be compared with.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub results: &'a Results,
    pub series: &'a Series,
    pub row: &'a Row,
}

/// Every table that has a row.
pub fn all(results: &Results) -> String {
    let mut sources = Sources::default();
    let text = |table: &Table| table.text(&table.entries(results), &mut sources);
    let texts: Vec<_> = TABLES.iter().filter_map(text).collect();
    texts.join("\n")
}

impl Table {
    pub fn entries<'a>(&self, results: &'a Results) -> Vec<Entry<'a>> {
        let wanted = results.rows().into_iter().filter(|(_, row)| (self.wants)(row));
        wanted.map(|(series, row)| Entry { results, series, row }).collect()
    }

    /// Followed by the sources that the page has not given yet.
    pub fn text<'a>(&self, entries: &[Entry<'a>], sources: &mut Sources<'a>) -> Option<String> {
        entries.first()?;
        let (mut columns, given) = (self.figures(entries), sources.0.len());
        columns.push(("Runs", entries.iter().map(|entry| entry.runs()).collect()));
        columns.push(("Source", entries.iter().map(|&entry| sources.label(entry)).collect()));
        let mut text = markdown(columns);
        if sources.0.len() > given {
            text.push('\n');
        }
        for &entry in &sources.0[given..] {
            let _ = writeln!(text, "- {}: {}", sources.known_label(entry), entry.source());
        }
        Some(text)
    }

    /// The columns that say what each row is, and then its figures.
    pub fn figures(&self, entries: &[Entry]) -> Vec<(&'static str, Vec<String>)> {
        let cells = |cell: &dyn Fn(&Entry) -> String| entries.iter().map(cell).collect::<Vec<_>>();
        let mut machines = cells(&|entry| entry.results.machine.clone());
        if machines.iter().all(|machine| *machine == machines[0]) {
            machines.clear();
        }
        let mut columns = vec![
            ("Machine", machines),
            ("Model", cells(&|entry| entry.row.case.model.clone())),
            (self.heading, cells(&|entry| entry.row.case.workload.to_string())),
            ("Engine", cells(&|entry| entry.row.case.engine.to_string())),
        ];
        for &(heading, column) in self.columns {
            columns.push((heading, cells(&|entry| entry.cell(column).unwrap_or_default())));
        }
        columns
    }
}

/// Without the columns that are empty.
pub fn markdown(mut columns: Vec<(&str, Vec<String>)>) -> String {
    columns.retain(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()));
    let line = |cells: Vec<&str>| format!("| {} |\n", cells.join(" | "));
    let mut text = line(columns.iter().map(|&(heading, _)| heading).collect());
    text += &format!("{}|\n", "|---".repeat(columns.len()));
    for row in 0..columns.first().map_or(0, |(_, cells)| cells.len()) {
        text += &line(columns.iter().map(|(_, cells)| &*cells[row]).collect());
    }
    text
}

/// An entry of each series that a page has cited so far.
#[derive(Default)]
pub struct Sources<'a>(Vec<Entry<'a>>);

impl<'a> Sources<'a> {
    fn label(&mut self, entry: Entry<'a>) -> String {
        if !self.0.iter().any(|cited| cited.is_beside(entry.series)) {
            self.0.push(entry);
        }
        self.known_label(entry)
    }

    fn known_label(&self, entry: Entry) -> String {
        let earlier = self.0.iter().take_while(|cited| !cited.is_beside(entry.series));
        format!("S{}", earlier.count() + 1)
    }
}

impl Entry<'_> {
    fn is_beside(&self, series: &Series) -> bool {
        std::ptr::eq(self.series, series)
    }

    fn cell(&self, column: Column) -> Option<String> {
        match column {
            Plain(figure) => Some(figure.show(self.row.median(figure)?)),
            Mean(figure, parts) => Some(figure.show(self.row.median(figure)? / parts as f64)),
            Compared(figure) => {
                let ratio = self.ratio(figure, Peer::Llama).map(|ratio| format!(" ({ratio})"));
                Some(self.cell(Plain(figure))? + &ratio.unwrap_or_default())
            }
            Ratios(figures, peer) => {
                let ratios = figures.iter().map(|&figure| self.ratio(figure, peer));
                Some(ratios.collect::<Option<Vec<_>>>()?.join(", "))
            }
            Of(peer, figure) => Some(figure.show(self.best(peer, figure)?.1)),
        }
    }

    fn ratio(&self, figure: Figure, peer: Peer) -> Option<String> {
        let (is_beside, theirs) = self.best(peer, figure)?;
        let mark = if is_beside { "" } else { APART };
        Some(format!("{:.2}x{mark}", self.row.median(figure)? / theirs))
    }

    /// The peers' best figure, from this same series if it has one, and whether it is from there.
    fn best(&self, peer: Peer, figure: Figure) -> Option<(bool, f64)> {
        let peers = self.results.rows().into_iter().filter(|(_, row)| self.has_peer(peer, row));
        let figures =
            peers.filter_map(|(series, row)| Some((self.is_beside(series), row.median(figure)?)));
        let merit = |value: f64| if TURNS.contains(&figure) { -value } else { value };
        figures.max_by(|a, b| a.0.cmp(&b.0).then(merit(a.1).total_cmp(&merit(b.1))))
    }

    fn has_peer(&self, peer: Peer, other: &Row) -> bool {
        let own @ Case { workload, engine, .. } = &self.row.case;
        let with = |engine| Case { engine, ..own.clone() };
        let wanted = match (peer, *workload) {
            _ if engine.program != Program::Spillway => return false,
            (Peer::Baseline, _) => with(Engine { program: Program::Baseline, ..engine.clone() }),
            (Peer::Cuda, _) => with(Engine { backend: Some("cuda".into()), ..engine.clone() }),
            (Peer::Bench, Workload::Served(tokens)) => {
                Case { workload: Workload::Prompt(tokens), ..own.clone() }
            }
            (Peer::Bench, _) => return false,
            (Peer::Llama, _) => {
                let peak = other.median(CardPeakBytes).zip(engine.card_bytes);
                if peak.is_some_and(|(peak, budget)| peak > budget as f64) {
                    return false;
                }
                let (card_bytes, setting) = (engine.card_bytes, other.case.engine.clone());
                if !matches!(setting.program, Program::Llama | Program::Ik) {
                    return false;
                }
                with(Engine { card_bytes, memory_bytes: None, ..setting })
            }
        };
        other.case == wanted && wanted != *own
    }

    fn runs(&self) -> String {
        let (kept, all) = (self.row.kept().count(), self.row.runs.len());
        match self.row.runs.iter().find_map(|run| run.failure.as_ref()) {
            _ if self.series.is_transcribed => String::new(),
            Some(cause) => format!("{kept} of {all}; {}", cause.replace(['\n', '|'], " ")),
            None if kept < all => format!("{kept} of {all}"),
            None => kept.to_string(),
        }
    }

    fn source(&self) -> String {
        let Series { date, commit, is_transcribed, hardware, command, note, .. } = self.series;
        let commit = commit.as_deref().unwrap_or("an unknown commit");
        let date = date.as_deref().unwrap_or("an unknown date");
        let mut text = match is_transcribed {
            true => {
                format!("{hardware}. As recorded at {commit} ({date}), and not measured since.")
            }
            false => format!("{hardware}. Measured at {commit} ({date})."),
        };
        let limits = [MemoryBytesPerSecond, DiskBytesPerSecond, MultiplyAddsPerSecond]
            .map(|limit| Some(limit.show(self.series.median(limit)?)));
        if let [Some(memory), Some(disk), Some(arithmetic)] = limits {
            let _ = write!(
                text,
                " Memory reads {memory}, the disk {disk}, and {arithmetic} bytes are multiplied a second."
            );
        }
        text.extend(note.iter().map(|note| format!("\n  {note}")));
        text.extend(command.iter().map(|command| format!("\n  `{command}`")));
        text
    }
}
