//! One rank's records as events of Chrome's JSON trace format. A rank is a process there, and a track is a thread.

use std::fmt::Write;
use std::sync::Arc;

use serde_json::{Value, json};

use super::recorder::{Harvest, Record, Recorder};
use super::summary::Totals;
use super::{Station, clock};

pub(super) struct Source {
    recorder: Arc<Recorder>,
    /// Perfetto takes 0 for the kernel's idle task, so processes and threads count from 1.
    process: usize,
    /// By track, in quotes.
    titles: Vec<String>,
    /// Events that have not been taken yet. Each starts with a comma.
    text: String,
    started: i64,
    pub totals: Totals,
}

impl Source {
    pub fn new(recorder: Arc<Recorder>, station: &Station) -> Self {
        recorder.restart();
        let (process, titles, text, totals) = (station.rank.index() + 1, Vec::new(), String::new(), Totals::default());
        let mut source = Self { recorder, process, titles, text, started: clock(), totals };
        source.describe("process_name", 0, json!({"name": station.title}));
        source.describe("process_sort_index", 0, json!({"sort_index": process}));
        source
    }

    /// The events since the last call, with `offset` nanoseconds added to their times.
    pub fn take(&mut self, offset: i64, is_last: bool) -> String {
        let Harvest { tracks, records, dropped } = self.recorder.harvest(is_last);
        for (title, is_thread) in tracks {
            self.titles.push(Value::from(title.as_str()).to_string());
            self.describe("thread_name", self.titles.len(), json!({"name": title}));
            self.describe("thread_sort_index", self.titles.len(), json!({"sort_index": u8::from(!is_thread)}));
        }
        self.text.reserve(100 * records.len());
        for record in &records {
            self.totals.add(record);
            self.write(record, offset);
        }
        (self.totals.elapsed, self.totals.dropped) = (clock() - self.started, self.totals.dropped + dropped);
        std::mem::take(&mut self.text)
    }

    fn describe(&mut self, name: &str, thread: usize, arguments: Value) {
        let event = json!({"ph": "M", "name": name, "pid": self.process, "tid": thread, "args": arguments});
        _ = write!(self.text, ",\n{event}");
    }

    fn write(&mut self, record: &Record, offset: i64) {
        let Self { process, text, .. } = self;
        let (name, thread, start, time) =
            (record.name, record.track + 1, record.start + offset, record.end - record.start);
        _ = write!(text, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",\"pid\":{process},\"tid\":{thread},");
        _ = write!(
            text,
            "\"ts\":{}.{:03},\"dur\":{}.{:03}",
            start / 1000,
            start.max(0) % 1000,
            time / 1000,
            time % 1000
        );
        if let Some(operation) = record.operation.filter(|_| !record.is_phase()) {
            _ = write!(text, ",\"args\":{{\"operation\":{}}}", self.titles[operation as usize]);
        }
        text.push('}');
    }
}
