//! The report as one HTML file, without scripts and without anything to load.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use plotters::style::RGBColor;
use xroce_verify::Check;
use xroce_verify::report::{CheckReport, Plot, Report, Verdict};

use super::plots;
use super::words::{self, escaped};

const HEAD: &str = concat!(
    "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
    "<style>\n",
    include_str!("report.css"),
    "</style>\n"
);

fn badge(verdict: Verdict) -> String {
    format!("<span class=\"verdict {verdict}\">{verdict}</span>")
}

fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let row = |tag: &str, cells: &[String]| {
        let cells = cells
            .iter()
            .fold(String::new(), |row, cell| row + &format!("<{tag}>{}</{tag}>", escaped(cell)));
        format!("<tr>{cells}</tr>\n")
    };
    let rows: String = rows.into_iter().map(|cells| row("td", &cells)).collect();
    format!("<table>\n{}{rows}</table>\n", row("th", &titles.map(String::from)))
}

/// A box with a list, unless the list is empty.
fn note(class: &str, title: &str, items: impl IntoIterator<Item = String>) -> String {
    let items = items
        .into_iter()
        .fold(String::new(), |list, item| list + &format!("<li>{}</li>", escaped(&item)));
    if items.is_empty() {
        items
    } else {
        format!("<div class=\"note {class}\"><b>{title}</b><ul>{items}</ul></div>\n")
    }
}

fn figure(page: &mut String, plot: &Plot) -> Result<()> {
    write!(page, "<figure><figcaption><b>{}</b>", escaped(&plot.title))?;
    for (nth, series) in
        plot.series.iter().enumerate().filter(|(_, series)| !series.points.is_empty())
    {
        let RGBColor(red, green, blue) = plots::colour(nth);
        write!(
            page,
            "<span><i style=\"background: rgb({red} {green} {blue})\"></i>{}</span>",
            escaped(&series.name)
        )?;
    }
    Ok(writeln!(page, "</figcaption>\n{}</figure>", plots::svg(plot)?)?)
}

fn figures<'a>(page: &mut String, plots: impl Iterator<Item = &'a Plot>) -> Result<()> {
    let mut drawn = plots.filter(|plot| plot.series.iter().any(|series| !series.points.is_empty()));
    page.push_str("<div class=\"plots\">");
    drawn.try_for_each(|plot| figure(page, plot))?;
    Ok(writeln!(page, "</div>")?)
}

fn section(page: &mut String, check: &CheckReport) -> Result<()> {
    let (name, meaning) = (&check.name, check.name.parse().map_or("", Check::meaning));
    writeln!(
        page,
        "<h2 id=\"{name}\">{name}{}</h2>\n<p class=\"soft\">{meaning}.</p>",
        badge(check.verdict)
    )?;
    writeln!(page, "<p>{}</p>", escaped(&check.summary))?;
    let title =
        if check.causes.len() > 1 { "These look alike from the hosts" } else { "The cause" };
    page.push_str(&note("causes", title, check.causes.iter().cloned()));
    page.push_str("<dl>");
    for (name, value) in check.numbers.iter().map(|(name, value)| words::number(name, value)) {
        write!(page, "<div><dt>{}</dt><dd>{}</dd></div>", escaped(&name), escaped(&value))?;
    }
    page.push_str("</dl>\n");
    figures(page, check.plots.iter())?;
    let open = if check.verdict > Verdict::Pass { " open" } else { "" };
    write!(page, "<details{open}><summary>Confirm it on the switch</summary><div class=\"pair\">")?;
    for (system, lines) in [("SONiC", &check.confirm.sonic), ("NX-OS", &check.confirm.nxos)] {
        write!(page, "<div><b>{system}</b><pre>{}</pre></div>", escaped(&lines.join("\n")))?;
    }
    Ok(writeln!(page, "</div></details>")?)
}

pub fn render(report: &Report) -> Result<String> {
    let mut page = format!(
        "{HEAD}<title>xroce verify: {}</title>\n<h1>xroce verify{}</h1>\n",
        report.verdict,
        badge(report.verdict)
    );
    let time = |seconds| {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
            .to_string()
    };
    let when = report.started.map_or("simulated".into(), time);
    writeln!(
        page,
        "<p>{}. {}</p>\n<p class=\"soft\">xroce {}, {when}</p>",
        words::tally(report),
        words::setting(report),
        report.xroce
    )?;
    page += &note("causes", "The run ended early", report.error.clone());
    page += "<table class=\"checks\">\n";
    for CheckReport { name, verdict, summary, .. } in &report.checks {
        let link = if *verdict == Verdict::Skipped {
            name.clone()
        } else {
            format!("<a href=\"#{name}\">{name}</a>")
        };
        writeln!(
            page,
            "<tr><td>{}</td><td>{link}</td><td>{}</td></tr>",
            badge(*verdict),
            escaped(summary)
        )?;
    }
    page += "</table>\n";
    page += &note(
        "",
        "About the hosts, not the switch",
        report.findings.iter().map(|it| format!("{}: {}", it.host, it.text)),
    );
    let headlines = report
        .checks
        .iter()
        .filter(|check| ["ecn-curve", "pfc-lossless", "fairness"].contains(&&*check.name));
    if headlines.clone().count() > 1 {
        figures(
            &mut page,
            headlines
                .filter_map(|check| check.plots.get(usize::from(check.name == "pfc-lossless"))),
        )?;
    }
    if let Some(changes) = &report.changes {
        page += "<h2>Since the baseline</h2>\n";
        page += &match changes.is_empty() {
            true => "<p>Nothing has changed.</p>\n".into(),
            false => table(
                ["what", "before", "now"],
                changes.iter().map(|it| [&it.what, &it.before, &it.now].map(String::clone)),
            ),
        };
    }
    report
        .checks
        .iter()
        .filter(|check| check.verdict != Verdict::Skipped)
        .try_for_each(|check| section(&mut page, check))?;
    page += "<h2>Hosts</h2>\n";
    page += &table(words::HOST_TITLES, report.hosts.iter().map(words::host_cells));
    writeln!(page, "<h2>Packets</h2>\n<p>{}</p>", words::all_packets(report))?;
    let rows = report.checks.iter().filter(|check| check.packets.sent > 0).map(
        |CheckReport { name, packets: it, .. }| {
            let counts = [
                it.sent,
                it.received,
                it.trimmed,
                it.lost_at_sender,
                it.lost_in_fabric,
                it.lost_at_receiver,
            ];
            std::array::from_fn(|column| {
                column.checked_sub(1).map_or(name.clone(), |nth| counts[nth].to_string())
            })
        },
    );
    page += &table(
        [
            "check",
            "sent",
            "received",
            "trimmed",
            "lost at senders",
            "lost in the fabric",
            "lost at receivers",
        ],
        rows,
    );
    writeln!(page, "<h2>Plan</h2>\n<pre>{}</pre>\n</html>", escaped(&report.plan))?;
    Ok(page)
}
