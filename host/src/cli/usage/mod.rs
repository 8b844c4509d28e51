//! `spanloom usage`.

mod print;
mod totals;

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use jiff::Timestamp;

use self::totals::Totals;
use super::progress::Progress;
use crate::config::Moment;
use crate::support::text;

const MAX_LINE_BYTES: u64 = 1 << 20;
/// How many bad lines are logged for each file. The rest are only counted.
const MAX_NAMED_FAULTS: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// Logs that `--output usage=FILE` wrote, plain or gzipped. `-` is stdin. A line that is there
    /// twice counts once, which takes up to 60 MB of memory for each million lines
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// One row for each value of these keys of the log, such as `tenant.id,model`; or of `month`,
    /// `day` or `hour`, in UTC
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    by: Vec<String>,

    /// Leave out the requests that began before this, as in 2026-01, 2026-01-31 (both in UTC) or
    /// 2026-01-31T08:00:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,

    /// Leave out the requests that began at this time or later
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,

    /// Print CSV, which has its columns whether or not a line has them
    #[arg(long)]
    csv: bool,
}

impl Usage {
    pub(crate) fn run(self) -> Result<()> {
        let period = self.since.unwrap_or(Timestamp::MIN)..self.until.unwrap_or(Timestamp::MAX);
        ensure!(
            !period.is_empty(),
            "--until is not later than --since; give the first moment after the period"
        );
        let mut totals = Totals::new(
            self.by.iter().map(|key| key.trim().into()).collect(),
            period,
        );
        let mut progress = Progress::new(&self.files, true);
        let mut faults = 0;
        for file in &self.files {
            ensure!(
                !file.is_dir(),
                "{} is a folder; name the files in it",
                file.display()
            );
            let mut named = Vec::new();
            read(progress.open(file)?, &mut totals, |line, problem| {
                faults += 1;
                if named.len() < MAX_NAMED_FAULTS {
                    named.push(format!("{}:{line}: {problem}", file.display()));
                }
            });
            progress.clear();
            named.iter().for_each(|fault| log::error!("{fault}"));
        }
        let report = totals.finish();
        let printed = if self.csv {
            print::csv(&report, io::stdout())
        } else {
            print::table(&report, io::stdout())
        };
        if printed
            .as_ref()
            .is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            printed?;
        }
        for key in &report.absent_keys {
            log::warn!(
                "no line has the key `{}`; an attribute is logged only if `plugins.usage.config.attributes` lists it",
                text::printable(key)
            );
        }
        if report.unpriced > 0 {
            log::warn!(
                "{} of the lines have tokens and no cost; `--by model` shows whose they are",
                report.unpriced
            );
        }
        if report.unmeasured > 0 {
            log::warn!(
                "{} of the requests succeeded and have no usage; `--by model,operation` shows whose they are",
                report.unmeasured
            );
        }
        ensure!(
            faults == 0,
            "{faults} of the lines could not be read; the totals are of all the others"
        );
        Ok(())
    }
}

/// Adds each line of `input` to `totals`. Calls `on_fault` with the line number and problem of each bad line.
fn read(input: impl Read, totals: &mut Totals, mut on_fault: impl FnMut(u64, &str)) {
    let mut input = BufReader::new(input);
    let is_gzipped = input
        .fill_buf()
        .is_ok_and(|start| start.starts_with(&[0x1f, 0x8b]));
    let input: Box<dyn Read> = if is_gzipped {
        Box::new(MultiGzDecoder::new(input))
    } else {
        Box::new(input)
    };
    let mut input = BufReader::with_capacity(
        1 << 16,
        DecodeReaderBytesBuilder::new().strip_bom(true).build(input),
    );
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        match input
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
        {
            Ok(0) => break,
            Ok(length) if length as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n") => {
                on_fault(
                    number,
                    "it is longer than 1 MiB, which no line of a usage log is",
                );
                drop(input.skip_until(b'\n'));
            }
            Ok(_) => {
                let (text, _) = UTF_8.decode_without_bom_handling(&line);
                if let Err(problem) = totals.add(text.trim()) {
                    on_fault(number, &problem);
                }
            }
            Err(error) => {
                return on_fault(
                    number,
                    &format!("{error}; the rest of the file is not read"),
                );
            }
        }
    }
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map(|Moment(time)| time)
}
