//! The 22 TPC-H queries: `tpchgen`'s templates, with the specification's validation parameters.

use tpchgen::q_and_a::queries::query;

use crate::workload::Workload;

/// Each query's parameters, and what follows its last clause: the specification's row limit, or a
/// key that orders the rows which tie.
const QUERIES: [(&str, &str); 22] = [
    ("90", ""),
    ("15,BRASS,EUROPE", " limit 100"),
    ("BUILDING,1995-03-15", " limit 10"),
    ("1993-07-01", ""),
    ("ASIA,1994-01-01", ""),
    ("1994-01-01,0.06,24", ""),
    ("FRANCE,GERMANY", ""),
    ("BRAZIL,AMERICA,ECONOMY ANODIZED STEEL", ""),
    ("green", ""),
    ("1993-10-01", " limit 20"),
    ("GERMANY,(0.0001 / SF)", ", ps_partkey"),
    ("MAIL,SHIP,1994-01-01", ""),
    ("special,requests", ""),
    ("1995-09-01", ""),
    ("1996-01-01", ""),
    ("Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9", ""),
    ("Brand#23,MED BOX", ""),
    ("300", " limit 100"),
    ("Brand#12,Brand#23,Brand#34,1,10,20", ""),
    ("forest,1994-01-01,CANADA", ""),
    ("SAUDI ARABIA", " limit 100"),
    ("13,31,23,29,30,18,17", ""),
];

pub fn workload(scale_factor: f64) -> Workload {
    let mut text = String::new();
    for (number, (parameters, ending)) in (1..).zip(QUERIES) {
        let mut sql = query(number).expect("TPC-H has 22 queries").to_owned();
        let parameters = parameters.replace("SF", &format!("{scale_factor:?}"));
        let parameters: Vec<_> = parameters.split(',').collect();
        // From the last, because `:1` is also the start of `:10`.
        for (index, value) in parameters.iter().enumerate().rev() {
            sql = sql.replace(&format!(":{}", index + 1), value);
        }
        let sql = sql
            .replace("day (3)", "day")
            .replace("revenue:s", "revenue0");
        // DataFusion adds these as floats, and so would miss the discount 0.07.
        let sql = sql.replace("0.06 + 0.01", "0.07");
        // Q15's view becomes a common table expression, so that each case is one statement.
        let sql = match sql.split(';').collect::<Vec<_>>()[..] {
            [view, select, _, _] => {
                let view = view
                    .replace("create view", "with")
                    .replacen(") as", ") as (", 1);
                format!("{view}) {select}")
            }
            _ => sql.replace(';', ending),
        };
        text += &format!("/*tpch22_q{number}*/ {sql};\n");
    }
    Workload::parse(&text)
}
