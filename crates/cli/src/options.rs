//! The command line. Its flags mean what they mean in `datafusion-cli`.

use std::num::NonZero;
use std::path::PathBuf;

use clap::Parser;
use clap::builder::NonEmptyStringValueParser;
use datafusion_cli::object_storage::is_stdin_location;
use datafusion_cli::pool_type::PoolType;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::MaxRows;

/// DataFusion's SQL shell, with its queries on an NVIDIA GPU.
#[derive(Parser)]
#[command(name = "datafusion-cuda", version)]
pub struct Options {
    /// Runs these statements, and exits
    #[arg(short, long, value_name = "SQL", num_args = 1.., value_parser = NonEmptyStringValueParser::new())]
    pub command: Vec<String>,
    /// Runs these files, then any statements of -c, and exits
    #[arg(short, long, num_args = 1..)]
    file: Vec<PathBuf>,
    /// Runs these files before the prompt, in place of ~/.datafusionrc
    #[arg(short, long, value_name = "FILE", num_args = 0.., conflicts_with = "file")]
    rc: Option<Vec<PathBuf>>,
    /// Prints nothing but results
    #[arg(short, long)]
    pub quiet: bool,
    /// How results are printed
    #[arg(long, value_enum, default_value_t = PrintFormat::Automatic)]
    pub format: PrintFormat,
    /// The most rows that a table shows, or `inf`
    #[arg(long, default_value = "40")]
    pub maxrows: MaxRows,
    /// Highlights SQL as it is typed
    #[arg(long)]
    pub color: bool,
    /// The folder in which relative paths in SQL start
    #[arg(short = 'p', long, value_name = "FOLDER")]
    pub data_path: Option<PathBuf>,
    /// The rows of a batch
    #[arg(short, long, value_name = "ROWS")]
    pub batch_size: Option<NonZero<usize>>,
    /// The most host memory that queries take, such as 10g. For the GPU's, SET cuda.memory_limit
    #[arg(short, long, value_name = "SIZE", value_parser = size)]
    pub memory_limit: Option<u64>,
    /// How operators share that memory: greedy or fair
    #[arg(long, value_name = "TYPE", default_value_t = PoolType::Greedy)]
    pub mem_pool_type: PoolType,
    /// The most disk space that queries spill to, such as 100g
    #[arg(short, long, value_name = "SIZE", value_parser = size)]
    pub disk_limit: Option<u64>,
    /// What runs on the GPU, as SET cuda.mode would choose
    #[arg(long, value_name = "MODE", value_parser = ["auto", "always", "strict", "off"], ignore_case = true)]
    pub cuda_mode: Option<String>,
    /// Checks the driver, NVRTC, the cards and the cache, compiles the kernels, runs one, and exits
    #[arg(long, exclusive = true)]
    pub doctor: bool,
}

fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

impl Options {
    pub fn is_interactive(&self) -> bool {
        self.command.is_empty() && self.file.is_empty()
    }

    pub fn takes_sql_from_stdin(&self) -> bool {
        let mut files = self.file.iter().filter_map(|file| file.to_str());
        self.is_interactive() || files.any(is_stdin_location)
    }

    /// The files that run first.
    pub fn scripts(&self) -> Vec<PathBuf> {
        match &self.rc {
            _ if !self.is_interactive() => self.file.clone(),
            Some(files) => files.clone(),
            None => {
                let own = dirs::home_dir().map(|home| home.join(".datafusionrc"));
                own.into_iter().filter(|file| file.exists()).collect()
            }
        }
    }
}
