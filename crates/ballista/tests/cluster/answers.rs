//! The 22 TPC-H queries give the answers in DataFusion's files, with the device at work in each.

use std::path::Path;
use std::sync::Arc;

use datafusion::prelude::SessionContext;
use sqllogictest::{
    DefaultColumnType, QueryExpect, Record, default_normalizer, default_validator, parse_file,
};

use crate::{Result, analyze, ran_on_device, rows, share, start, tpch};

const FOLDER: &str = "datafusion/datafusion/sqllogictest/test_files/tpch/answers";
const TABLES: &str = "customer lineitem nation orders part partsupp region supplier";
const OPERATORS: [&str; 3] = ["AggregateExec", "HashJoinExec", "SortExec"];

fn query_and_answer(file: &Path) -> Result<(String, Vec<String>)> {
    let records = parse_file::<DefaultColumnType>(file)?;
    let found = records.into_iter().find_map(|record| match record {
        Record::Query {
            sql,
            expected: QueryExpect::Results { results, .. },
            ..
        } => Some((sql, results)),
        _ => None,
    });
    Ok(found.ok_or("a file has no query")?)
}

pub async fn check(outside: &Path, every: usize) -> Result {
    let (_cluster, client) = start(&[], &[&[], &[]]).await?;
    let (local, folder) = (SessionContext::new(), tempfile::tempdir()?);
    for table in TABLES.split(' ') {
        local.register_table(table, Arc::new(tpch::table(table, 0.1, 4)?))?;
        share(&local, table, folder.path(), &client).await?;
    }
    let numbers = (1..=22).step_by(every);
    let (mut operators, mut on_device) = (0, 0);
    for number in numbers.clone() {
        let file = outside.join(FOLDER).join(format!("q{number}.slt.part"));
        let (sql, answer) = query_and_answer(&file)?;
        let found = rows(&client, &sql).await?;
        let is_right = default_validator(default_normalizer, &found, &answer);
        assert!(is_right, "q{number} gave {found:?}, and not {answer:?}");

        let nodes = analyze(&client, &sql).await?;
        let is_operator = |node: &&String| OPERATORS.iter().any(|name| node.starts_with(name));
        let own = nodes.iter().filter(is_operator);
        let used = own.clone().filter(|node| ran_on_device(node)).count();
        assert!(used > 0, "q{number} ran no kernel: {nodes:#?}");
        operators += own.count();
        on_device += used;
    }
    println!(
        "TPC-H on a cluster: {} passed, with {on_device} of {operators} aggregates, joins and sorts on the device",
        numbers.count()
    );
    Ok(())
}
