//! The builder's start over an input whose rows are those of [fused joins](FusedProbe).

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;

use super::{Builder, Visible};
use crate::codegen::join::{JoinKeys, look_up};
use crate::codegen::program::{Argument, TablePart};
use crate::codegen::value::Value;
use crate::codegen::{FusedProbe, Input, Keep, Lowered, expression, refuse};
use crate::ir::{Term, call};

/// What the joins so far have left to do, and have done.
#[derive(Default)]
struct Probes {
    faults: Vec<Term>,
    /// The word that each has found.
    lookups: Vec<Term>,
}

impl Builder {
    /// A program over the rows of `input`, before its steps.
    pub(super) fn over_rows(input: &Input) -> Lowered<Self> {
        let mut probes = Probes::default();
        let mut builder = Self::probing(input, &|_| Term::row(), &mut probes)?;
        if let Some(probe) = &input.layout.fused {
            if probe.order.len() == builder.statements.len() {
                let tests = probe
                    .order
                    .iter()
                    .map(|test| builder.statements[*test].clone());
                builder.statements = tests.collect();
            }
            // The joins then run by themselves, and their reader finds the row's own error.
            builder.describe_failure("a row failed beside a fused join");
            if let Some(fails) = Term::any(probes.faults) {
                builder.fail_if(&fails);
            }
        }
        Ok(builder)
    }

    /// The same for rows that are known to have passed. `row` gives the number of each in the input's columns.
    pub fn over_known_rows(input: &Input, row: &dyn Fn(&mut Self) -> Term) -> Lowered<Self> {
        let mut builder = Self::probing(input, row, &mut Probes::default())?;
        (builder.statements, builder.drops_rows) = (Vec::new(), false);
        Ok(builder)
    }

    /// A program with a row for one in every `stride` of `input`, which drops none. Beside it come the tests that it
    /// would drop them by, and the word that each join looks up.
    pub fn sampling(input: &Input, stride: usize) -> Lowered<(Self, Vec<Term>, Vec<Term>)> {
        let row = |builder: &mut Self| {
            let stride = builder.word(stride as u64);
            Term::row() * &stride + (((call!(Mix, Term::row()) >> 32) * &stride) >> 32)
        };
        let mut probes = Probes::default();
        let mut builder = Self::probing(input, &row, &mut probes)?;
        builder.steps(input)?;
        let tests = builder
            .statements
            .drain(..)
            .flat_map(Term::into_test)
            .collect();
        builder.drops_rows = false;
        Ok((builder, tests, probes.lookups))
    }

    #[recursive::recursive]
    fn probing(
        input: &Input,
        row: &dyn Fn(&mut Self) -> Term,
        probes: &mut Probes,
    ) -> Lowered<Self> {
        let Some(probe) = &input.layout.fused else {
            let mut builder = Self::over_columns(input);
            builder.input_row = row(&mut builder);
            return Ok(builder);
        };
        let mut builder = Self::probing(&probe.input, row, probes)?;
        probes.faults.extend(builder.steps(&probe.input)?);
        builder.probe(probe, probes)?;
        // Such a pass leaves out the rows that the tests before it drop, so their order could not change.
        if builder.arguments.iter().any(Argument::is_row_pass) {
            return refuse("a pass over the rows between fused joins");
        }
        (builder.schema, builder.hoisted) = (Arc::clone(&input.schema), input.hoisted.clone());
        Ok(builder)
    }

    /// A row whose key or condition fails stays, so that it can fail the program.
    fn probe(&mut self, probe: &FusedProbe, probes: &mut Probes) -> Lowered<()> {
        let table = probes.lookups.len();
        let keys = JoinKeys {
            columns: &probe.keys,
            nulls_are_equal: probe.nulls_are_equal,
        };
        let view = |builder: &mut Self, word| {
            builder.argument(Argument::Table(table, TablePart::View(word)))
        };
        let (word, _, mut fails) = look_up(self, &keys, view)?;
        let mut matches = word.is_not(0);
        // With no match, it is the table's first row.
        let row = &word - matches.word(0);
        probes.lookups.push(word);
        let is_found = matches.clone();

        let mut stored = Vec::new();
        for (column, layout) in probe.table.iter().enumerate() {
            let mut address = |part| self.argument(Argument::Table(table, part));
            let valid = layout
                .nullable
                .then(|| call!(IsValid, address(TablePart::Validity(column)), &row));
            stored.push((
                address(TablePart::Values(column, layout.stored())).load(layout.stored(), &row),
                valid,
            ));
        }
        let own = std::mem::take(&mut self.visible);
        let show = |builder: &mut Self, only: Option<&Term>, fails: &Option<Term>| {
            let columns = probe
                .table
                .iter()
                .zip(&stored)
                .map(|(layout, (stored, valid))| {
                    let value = builder.decoded(
                        layout,
                        &only.map_or(stored.clone(), |only| only.or_zero(stored)),
                    )?;
                    let valid = Term::all([valid, &only.cloned()]);
                    Ok(Visible::Computed(Value { valid, ..value }, fails.clone()))
                });
            let mut sides = [own.clone(), columns.collect::<Lowered<_>>()?];
            sides.rotate_left(probe.is_table_first.into());
            builder.visible = sides.concat();
            Lowered::Ok(())
        };
        show(self, None, &fails)?;
        let or_fails =
            |test: &Term, fails: &Option<Term>| fails.iter().fold(test.clone(), |a, b| a | b);
        if probe.keep == Keep::Matched {
            self.keep_if(&or_fails(&is_found, &fails));
        }
        if let Some(condition) = &probe.condition {
            self.schema = Arc::clone(&probe.pair);
            self.may_visit_host = false;
            let verdict = expression::verdict(self, condition)?;
            self.may_visit_host = true;
            matches = matches & verdict.stays;
            fails = Term::any(
                fails
                    .into_iter()
                    .chain(verdict.fails.map(|fails| fails & &is_found))
                    .collect::<Vec<_>>(),
            );
        }
        match probe.keep {
            Keep::Matched if probe.condition.is_some() => self.keep_if(&or_fails(&matches, &fails)),
            Keep::Unmatched => self.keep_if(&or_fails(&!&matches, &fails)),
            Keep::All => show(self, Some(&matches), &fails)?,
            _ => {}
        }
        let mark = Visible::Computed(
            Value::new(&DataType::Boolean, matches, None)?,
            fails.clone(),
        );
        let output = probe
            .output
            .iter()
            .map(|column| column.map_or(Ok(mark.clone()), |column| self.visible(column)));
        self.visible = output.collect::<Lowered<_>>()?;
        probes.faults.extend(fails);
        Ok(())
    }
}
