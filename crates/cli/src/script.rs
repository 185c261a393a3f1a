//! Runs a file of SQL up to its first failure. `datafusion-cli` would print that, and go on.

use std::fs;
use std::path::PathBuf;

use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Whitespace};
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::print_options::PrintOptions;

use crate::Result;

pub struct Script {
    path: PathBuf,
    lines: Vec<String>,
}

impl Script {
    pub fn read(path: PathBuf) -> Result<Self> {
        let text =
            fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let lines = text.trim_start_matches('\u{feff}').lines();
        let mut lines = Vec::from_iter(lines.map(str::to_owned));
        if let Some(interpreter) = lines.first_mut().filter(|line| line.starts_with("#!")) {
            interpreter.clear();
        }
        Ok(Self { path, lines })
    }

    pub async fn run(&self, ctx: &SessionContext, printing: &PrintOptions) -> Result<()> {
        let mut start = 0;
        for end in self.ends().into_iter().chain([self.lines.len()]) {
            let lines = &self.lines[start..end];
            let sql = lines.join("\n").trim_start().to_owned();
            if let Err(error) = exec_from_commands(ctx, vec![sql], printing).await {
                let blank = lines.iter().take_while(|line| line.trim().is_empty());
                let line = start + blank.count() + 1;
                return Err(format!("{}, from line {line}: {error}", self.path.display()).into());
            }
            start = end;
        }
        Ok(())
    }

    /// The numbers, from 1, of the lines that end a statement and start no other.
    fn ends(&self) -> Vec<usize> {
        let (text, mut tokens) = (self.lines.join("\n"), Vec::new());
        // What cannot be read stays in the last piece, and fails when that is parsed.
        let _ = Tokenizer::new(&GenericDialect, &text).tokenize_with_location_into_buf(&mut tokens);
        let (mut ends, mut is_between) = (Vec::new(), false);
        for token in tokens {
            match token.token {
                Token::Whitespace(Whitespace::Newline | Whitespace::SingleLineComment { .. })
                    if is_between =>
                {
                    ends.push(token.span.start.line as usize);
                }
                Token::Whitespace(_) => {}
                other => is_between = other == Token::SemiColon,
            }
        }
        ends
    }
}
