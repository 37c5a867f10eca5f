//! Shows that a long run is alive: a bar on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use xroce_nic::{NEVER, Nanos};

use crate::console::Console;
use crate::perftest::settings::{SECOND, Settings};

const STEPS: u64 = 1000;

pub struct Progress {
    console: Console,
    size: usize,
    terminal: bool,
    bar: Option<ProgressBar>,
    /// When the next update is due, once the first call has set that.
    due: Option<Nanos>,
}

impl Progress {
    pub fn new(console: Console, settings: &Settings, size: usize) -> Self {
        // An endless run has its rows, and an end without completions has nothing to count.
        let shown = console == Console::Terminal
            && !settings.flags.infinite
            && (settings.sends() || settings.receives());
        Self {
            console,
            size,
            terminal: io::stderr().is_terminal(),
            bar: None,
            due: (!shown).then_some(NEVER),
        }
    }

    /// `measure` gives the fraction done and the messages so far.
    pub fn update(&mut self, now: Nanos, measure: impl FnOnce() -> (f64, u64)) {
        let (first, then) =
            if self.terminal { (SECOND, SECOND / 4) } else { (2 * SECOND, 5 * SECOND) };
        if now < *self.due.get_or_insert(now + first) {
            return;
        }
        self.due = Some(now + then);
        let (fraction, messages) = measure();
        let (fraction, text) =
            (fraction.min(1.0), format!("{messages} messages of {} bytes", self.size));
        if !self.terminal {
            return self.console.note(format_args!("progress: {:.0}%, {text}", 100.0 * fraction));
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(" {bar:30} {percent}%, {msg}, {eta} left");
            let bar = ProgressBar::new(STEPS).with_finish(ProgressFinish::AndClear);
            bar.with_style(style.expect("the template is valid"))
        });
        bar.set_message(text);
        bar.set_position((fraction * STEPS as f64) as u64);
    }
}
