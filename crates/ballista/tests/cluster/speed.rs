//! Times queries on two clusters that take turns: of stock executors, and of two that share the GPU.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;
use std::{fs, thread};

use clap::Args;
use datafusion::prelude::SessionContext;

use crate::loopback::Cluster;
use crate::{Result, analyze, program, ran_on_device, rows};

const EXECUTORS: usize = 2;

#[derive(Args)]
pub struct Options {
    /// A folder with a Parquet file, or a folder of them, for each table.
    tables: PathBuf,
    /// Files of one query each.
    #[arg(required = true)]
    queries: Vec<PathBuf>,
    /// The timed runs of each query, after one that is checked.
    #[arg(long, default_value = "3")]
    runs: NonZero<usize>,
    /// A setting for both clusters.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Prints the stages of the GPU's cluster, with their metrics.
    #[arg(long)]
    analyze: bool,
}

impl Options {
    async fn start(&self, place: &str) -> Result<(Cluster, SessionContext)> {
        let cores = thread::available_parallelism()?.get().div_ceil(EXECUTORS);
        let mut cluster = Cluster::start(&program(), &[])?;
        for _ in 0..EXECUTORS {
            cluster.add_executor(&[&format!("--vcores={cores}"), place])?;
        }
        let client = cluster.client().await?;
        for setting in &self.settings {
            let (key, value) = setting.split_once('=').ok_or("--set takes KEY=VALUE")?;
            let state = client.state_ref();
            state.write().config_mut().options_mut().set(key, value)?;
        }
        for file in fs::read_dir(&self.tables)? {
            let path = file?.path();
            let table = path.file_stem().unwrap_or_default().to_string_lossy();
            client
                .register_parquet(&*table, path.to_string_lossy(), Default::default())
                .await?;
        }
        Ok((cluster, client))
    }

    /// Prints CSV, in the form of the SQL benchmark's.
    pub async fn measure(self) -> Result {
        let (_stock_cluster, stock) = self.start("--stock").await?;
        let (_cuda_cluster, cuda) = self.start("--cuda-cache-limit=25%").await?;
        println!("case,path,median_ms");
        for file in &self.queries {
            let sql = fs::read_to_string(file)?;
            let name = file.file_stem().unwrap_or_default().display();
            // `auto` would get there by itself, once its kernels are compiled and its columns cached.
            rows(&cuda, "SET cuda.mode = 'always'").await?;
            let mut answers = [rows(&stock, &sql).await?, rows(&cuda, &sql).await?];
            answers.iter_mut().for_each(|answer| answer.sort());
            assert!(answers[0] == answers[1], "{name} has another answer");
            let nodes = analyze(&cuda, &sql).await?;
            assert!(nodes.iter().any(|node| ran_on_device(node)), "{nodes:#?}");
            if self.analyze {
                eprintln!("{name}\n{}", nodes.join("\n"));
            }
            rows(&cuda, "SET cuda.mode = 'auto'").await?;

            let mut lanes = [("stock", &stock, Vec::new()), ("cached", &cuda, Vec::new())];
            for _ in 0..self.runs.get() {
                for (_, client, times) in &mut lanes {
                    let start = Instant::now();
                    client.sql(&sql).await?.collect().await?;
                    times.push(start.elapsed());
                }
            }
            for (path, _, mut times) in lanes {
                times.sort();
                let median = times[times.len() / 2].as_secs_f64();
                println!("{name},{path},{:.3}", median * 1e3);
            }
        }
        Ok(())
    }
}
