//! The README's chart.

/// A bar for each name, in microseconds. The first is ours.
pub fn bars(title: &str, bars: &[(&str, f64)]) -> String {
    let scale = 360.0 / bars.iter().map(|&(_, micros)| micros).fold(0.0, f64::max);
    let bar = |(index, &(name, micros)): (usize, &(&str, f64))| {
        let (y, width, fill) =
            (44 + 30 * index, micros * scale, if index == 0 { "#0b6bcb" } else { "#9aa5b1" });
        format!(
            "<g transform=\"translate(190 {y})\"><text x=\"-10\" y=\"15\" text-anchor=\"end\">{}</text>\
             <rect width=\"{width:.0}\" height=\"20\" fill=\"{fill}\"/><text x=\"{:.0}\" y=\"15\">{micros:.0} µs</text></g>\n",
            name.replace('`', ""),
            width + 8.0
        )
    };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"620\" height=\"{}\" font-family=\"sans-serif\" font-size=\"14\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/><text x=\"16\" y=\"26\" font-weight=\"bold\">{title}</text>\n{}</svg>\n",
        50 + 30 * bars.len(),
        bars.iter().enumerate().map(bar).collect::<String>()
    )
}
