//! Times the primitives on 64-bit columns in device memory, and prints CSV.

mod group;
mod join;
mod order;
mod scan;

use std::time::Instant;

use clap::Parser;
use datafusion_cuda::primitives::{Device, Error, Stream};

#[derive(Parser)]
struct Options {
    /// Runs only the cases whose names hold one of these.
    filters: Vec<String>,
    /// The rows of input.
    #[arg(long, default_value_t = 100_000_000)]
    rows: usize,
    /// The timed runs of each case, after one that is checked.
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    options: Options,
    stream: Stream,
}

impl Bench {
    fn wants(&self, case: &str) -> bool {
        let filters = &self.options.filters;
        filters.is_empty() || filters.iter().any(|filter| case.contains(filter))
    }

    /// Runs `work` once for `check`, which panics on a wrong answer, then prints its median time.
    fn time<T>(
        &self,
        (case, path): (&str, &str),
        mut work: impl FnMut() -> Result<T, Error>,
        check: impl FnOnce(T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        check(work()?)?;
        let mut times = Vec::new();
        for _ in 0..self.options.runs {
            self.stream.synchronize()?;
            let start = Instant::now();
            let answer = work()?;
            self.stream.synchronize()?;
            times.push(start.elapsed());
            drop(answer);
        }
        times.sort();
        println!(
            "{case},{path},{:.3}",
            times[times.len() / 2].as_secs_f64() * 1e3
        );
        Ok(())
    }
}

fn main() -> Result<(), Error> {
    let options = Options::parse();
    let device = Device::open(0)?;
    eprintln!("{} rows on {}", options.rows, device.name());
    let bench = Bench {
        options,
        stream: device.stream()?,
    };
    println!("case,path,median_ms");
    scan::run(&bench)?;
    group::run(&bench)?;
    join::run(&bench)?;
    order::run(&bench)
}
