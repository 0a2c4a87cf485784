//! Tables for a terminal.

pub fn render<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in [columns.map(String::from)].into_iter().chain(rows) {
        std::io::Write::write_all(&mut table, (row.join("\t") + "\n").as_bytes())
            .expect("memory takes any write");
    }
    let text = table.into_inner().expect("memory takes any write");
    String::from_utf8_lossy(&text).lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}
