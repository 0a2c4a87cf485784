//! Tables and numbers for people to read.

pub fn table<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in [columns.map(String::from)].into_iter().chain(rows) {
        std::io::Write::write_all(&mut table, (row.join("\t") + "\n").as_bytes())
            .expect("memory takes any write");
    }
    let text = table.into_inner().expect("memory takes any write");
    String::from_utf8_lossy(&text).lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}

/// Three digits of a small number, and the whole part of a large one.
pub fn significant(number: f64) -> String {
    let decimals = (2.0 - number.log10().floor()).clamp(0.0, 12.0) as usize;
    format!("{number:.decimals$}").parse::<f64>().unwrap_or(number).to_string()
}
