//! The report as HTML.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use xroce_verify::Check;
use xroce_verify::report::{CheckReport, Plot, Report, Verdict};

use super::words;
use crate::html::{self, HEAD, escaped, note, table};
use crate::plot::Chart;

fn badge(verdict: Verdict) -> String {
    format!("<span class=\"verdict {verdict}\">{verdict}</span>")
}

fn figures<'a>(page: &mut String, plots: impl Iterator<Item = &'a Plot>) -> Result<()> {
    let chart = |plot: &Plot| {
        let mut chart = Chart::new(&plot.title, &plot.x, &plot.y);
        for series in &plot.series {
            chart.add(&series.name, series.points.iter().copied()).dots = series.dots;
        }
        chart
    };
    html::figures(page, "plots", plots.map(chart))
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
                it.lost_unplaced,
            ];
            std::array::from_fn::<_, 8, _>(|column| {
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
            "lost, place unknown",
        ],
        rows,
    );
    writeln!(page, "<h2>Plan</h2>\n<pre>{}</pre>\n</html>", escaped(&report.plan))?;
    Ok(page)
}
