//! A whole cluster on this machine, for one run.

use std::num::NonZero;
use std::time::Instant;
use std::{env, thread};

use clap::Args;
use datafusion::arrow::util::pretty::print_batches;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::DFParser;

use crate::Result;
use crate::loopback::Cluster;

#[derive(Args)]
pub struct Options {
    /// The statements to run
    #[arg(
        short,
        long,
        value_name = "SQL",
        required = true,
        allow_hyphen_values = true
    )]
    command: Vec<String>,
    /// The GPU of each executor. By default, two share the first card
    #[arg(
        long,
        value_name = "NUMBERS",
        value_delimiter = ',',
        default_value = "0,0"
    )]
    cuda_devices: Vec<usize>,
    /// Starts executors without the plugin, to compare
    #[arg(long)]
    stock: bool,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let cluster = tokio::task::block_in_place(|| self.start())?;
        let ctx = cluster.client().await?;
        tokio::select! {
            outcome = self.run_commands(&ctx) => outcome,
            _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
        }
    }

    fn start(&self) -> Result<Cluster> {
        let mut cluster = Cluster::start(&env::current_exe()?, &[])?;
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let cores = format!("--vcores={}", cores.div_ceil(self.cuda_devices.len()));
        for device in &self.cuda_devices {
            let place = match self.stock {
                true => "--stock".into(),
                false => format!("--cuda-device={device}"),
            };
            cluster.add_executor(&[&cores, &place])?;
        }
        Ok(cluster)
    }

    async fn run_commands(&self, ctx: &SessionContext) -> Result<()> {
        for command in &self.command {
            for statement in DFParser::parse_sql(command)? {
                let start = Instant::now();
                let plan = ctx.state().statement_to_plan(statement).await?;
                let batches = ctx.execute_logical_plan(plan).await?.collect().await?;
                if !batches.is_empty() {
                    print_batches(&batches)?;
                    println!("Elapsed {:.3} seconds.\n", start.elapsed().as_secs_f64());
                }
            }
        }
        Ok(())
    }
}
