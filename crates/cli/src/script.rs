//! Runs a file of SQL up to its first failure. `datafusion-cli` would print that, and go on.

use std::fs;
use std::path::PathBuf;

use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace};

use datafusion_cli::print_options::PrintOptions;

use crate::{Result, shell};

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

    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    pub async fn run(&self, ctx: &SessionContext, printing: &PrintOptions) -> Result<()> {
        let mut start = 0;
        for end in self.ends().into_iter().chain([self.lines.len()]) {
            let lines = &self.lines[start..end];
            let sql = lines.join("\n").trim_start().to_owned();
            if let Err(error) = shell::run(ctx, printing, sql).await {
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
        let (mut ends, mut is_between) = (Vec::new(), false);
        for token in tokens(&self.text()) {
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

/// What cannot be read stays in the last piece of the text, and fails when that is parsed.
fn tokens(text: &str) -> Vec<TokenWithSpan> {
    let mut tokens = Vec::new();
    let _ = Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens);
    tokens
}

/// How many statements of `text` may read a table.
pub fn count_queries(text: String) -> usize {
    let is_from = |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == Keyword::FROM);
    let tokens = tokens(&text);
    let statements = tokens.split(|token| token.token == Token::SemiColon);
    statements.filter(|it| it.iter().any(is_from)).count()
}

/// The statements of `text`, so that one that fails does not stop the next.
pub fn statements(text: &str) -> Vec<String> {
    let semicolons = tokens(text)
        .into_iter()
        .filter(|token| token.token == Token::SemiColon);
    let mut ends = semicolons
        .map(|token| (token.span.start.line, token.span.start.column))
        .peekable();
    let (mut statements, mut statement) = (Vec::new(), String::new());
    for (line, characters) in (1..).zip(text.split_inclusive('\n')) {
        for (column, character) in (1..).zip(characters.chars()) {
            statement.push(character);
            if ends.next_if_eq(&(line, column)).is_some() {
                statements.push(std::mem::take(&mut statement));
            }
        }
    }
    let all = statements.iter().chain([&statement]).map(|sql| sql.trim());
    all.filter(|sql| !["", ";"].contains(sql))
        .map(Into::into)
        .collect()
}
