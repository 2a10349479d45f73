//! The chart of instructions in `docs/performance.md`.

use std::fmt::Write;

use anyhow::{Context, Result};

use super::{figures::Figures, stack::PACKET_INSTRUCTIONS};

const WIDTH: usize = 760;
/// Where the bars start, and the length of the longest.
const LEFT: f64 = 250.0;
const SPAN: f64 = 460.0;
const BAR: usize = 11;
const OURS: &str = "#1f6fb2";
const OTHER: &str = "#b4bac1";

/// A title, the names of two series, and for each row its label and both values.
struct Panel {
    title: &'static str,
    series: [&'static str; 2],
    rows: Vec<(String, [f64; 2])>,
}

fn verbs(figures: &Figures) -> Result<Panel> {
    let mut lines = figures.verbs.iter().map(|line| line.split('\t').collect::<Vec<_>>());
    let header = lines.next().context("the verbs were not measured")?;
    let row = |cells: Vec<&str>| {
        let cell = |name| {
            let cell = header.iter().zip(&cells).find(|(column, _)| **column == name);
            cell.map(|(_, cell)| *cell).with_context(|| format!("the verbs have no {name}"))
        };
        let values =
            [cell("instructions_per_wr")?.parse()?, cell("libmthca_instructions_per_wr")?.parse()?];
        Ok((format!("{}, batch {}", cell("operation")?, cell("batch")?), values))
    };
    let rows = lines.map(row).collect::<Result<_>>()?;
    Ok(Panel {
        title: "Instructions for each work request",
        series: ["mthca.sys", "libmthca"],
        rows,
    })
}

fn packets(figures: &Figures) -> Result<Panel> {
    let row = |(label, measure): (&str, _)| {
        let ours = figures.get([measure, "batch=32,neighbours=1", "instructions"])?;
        Ok((label.into(), [ours, PACKET_INSTRUCTIONS]))
    };
    let rows = [
        ("sent from one buffer", "ipoib_send"),
        ("sent from two buffers", "ipoib_send_split"),
        ("sent from three buffers", "ipoib_send_scattered"),
        ("sent in one list", "ipoib_send_stream"),
        ("received", "ipoib_receive"),
    ];
    let rows = rows.into_iter().map(row).collect::<Result<_>>()?;
    Ok(Panel {
        title: "Instructions for each IPoIB packet, batch 32",
        series: ["ribs", "target"],
        rows,
    })
}

pub fn draw(figures: &Figures) -> Result<String> {
    let (mut body, mut y) = (String::new(), 0);
    for panel in [verbs(figures)?, packets(figures)?] {
        panel.draw(&mut body, &mut y)?;
    }
    let size = format!(r#"width="{WIDTH}" height="{}""#, y + 10);
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" \
         font-size=\"12\" fill=\"#222\">\n<rect {size} fill=\"white\"/>\n{body}</svg>\n"
    ))
}

impl Panel {
    /// Draws from `y` down, and moves that on.
    fn draw(&self, svg: &mut String, y: &mut usize) -> std::fmt::Result {
        let bar = |svg: &mut String, (x, y): (f64, usize), width: f64, colour, label: &str| {
            let place = format!(r#"x="{x}" y="{y}" width="{width:.1}" height="{BAR}""#);
            writeln!(svg, r#"<rect {place} fill="{colour}"/>"#)?;
            let (x, y) = (x + width + 5.0, y + BAR - 1);
            writeln!(svg, r#"<text x="{x:.1}" y="{y}" font-size="11">{label}</text>"#)
        };
        *y += 28;
        writeln!(
            svg,
            r#"<text x="12" y="{y}" font-size="14" font-weight="bold">{}</text>"#,
            self.title
        )?;
        for ((name, colour), x) in self.series.iter().zip([OURS, OTHER]).zip([570.0, 660.0]) {
            bar(svg, (x, *y - BAR), BAR as f64, colour, name)?;
        }
        *y += 14;
        let longest = self.rows.iter().flat_map(|row| row.1).fold(0.0, f64::max);
        for (label, values) in &self.rows {
            let (x, middle) = (LEFT - 8.0, *y + BAR + 4);
            writeln!(svg, r#"<text x="{x}" y="{middle}" text-anchor="end">{label}</text>"#)?;
            for (value, colour) in values.iter().zip([OURS, OTHER]) {
                bar(svg, (LEFT, *y), value / longest * SPAN, colour, &format!("{value:.0}"))?;
                *y += BAR + 1;
            }
            *y += 7;
        }
        Ok(())
    }
}
