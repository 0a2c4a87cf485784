//! HTTP/2 frames, for clients that real ones would not be.

/// The preface, empty settings, the acknowledgement of the server's, and a wide window.
pub fn opening() -> Vec<u8> {
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    [preface, frame(4, 0, 0, &[]), frame(4, 1, 0, &[]), frame(8, 0, 0, &[0x7f, 0, 0, 0])].concat()
}

/// A GET with a tenant's key.
pub fn get(stream: u32, path: &str, tenant: &str) -> Vec<u8> {
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    // From HPACK's static table: GET, http, then the names `:path`, `:authority` and `authorization`.
    let key = text(&format!("Bearer key-{tenant}"));
    frame(1, 5, stream, &[&[0x82, 0x86, 4][..], &text(path), &[1], &text("a"), &[0x0f, 8], &key].concat())
}

pub fn cancel(stream: u32) -> Vec<u8> {
    frame(3, 0, stream, &[0, 0, 0, 8])
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags][..], &stream.to_be_bytes(), payload].concat()
}
