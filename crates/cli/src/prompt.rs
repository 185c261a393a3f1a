//! The interactive prompt, with the editing and the backslash commands of `datafusion-cli`.

use datafusion::prelude::SessionContext;
use datafusion_cli::command::{Command, OutputFormat};
use datafusion_cli::helper::CliHelper;
use datafusion_cli::print_options::PrintOptions;
use rustyline::Editor;
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;

use crate::script::statements;
use crate::{Result, shell};

const HISTORY: &str = ".history";

pub async fn run(ctx: &SessionContext, printing: &mut PrintOptions) -> Result<()> {
    let mut editor = Editor::<CliHelper, DefaultHistory>::new()?;
    // There is none before the first run.
    let _ = editor.load_history(HISTORY);
    loop {
        let dialect = ctx.copied_config().options().sql_parser.dialect;
        editor.set_helper(Some(CliHelper::new(&dialect, printing.color)));
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                println!("^C");
                continue;
            }
            Err(ReadlineError::Eof) => {
                println!("\\q");
                break;
            }
            Err(error) => return Err(error.into()),
        };
        if let Some(command) = line.strip_prefix('\\') {
            editor.add_history_entry(line.trim_end())?;
            match Vec::from_iter(command.split_whitespace()).join(" ").parse() {
                Ok(Command::Quit) => break,
                Ok(command) => show_error(obey(command, ctx, printing).await),
                Err(()) => eprintln!("{line:?} is not a command. \\? lists them"),
            }
            continue;
        }
        for sql in statements(&line) {
            editor.add_history_entry(&sql)?;
            tokio::select! {
                outcome = shell::run(ctx, printing, sql) => show_error(outcome.map_err(Into::into)),
                _ = tokio::signal::ctrl_c() => println!("^C"),
            }
        }
    }
    Ok(editor.save_history(HISTORY)?)
}

fn show_error(outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("{error}");
    }
}

async fn obey(command: Command, ctx: &SessionContext, printing: &mut PrintOptions) -> Result<()> {
    match command {
        Command::OutputFormat(None) => println!("Output format is {:?}.", printing.format),
        Command::OutputFormat(Some(option)) => option
            .parse::<OutputFormat>()
            .map_err(|()| format!("\\pset {option} is not a command. \\? lists them"))?
            .execute(printing)?,
        other => other.execute(ctx, printing).await?,
    }
    Ok(())
}
