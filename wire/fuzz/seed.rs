//! Writes the fuzzer's first inputs into the directory that it is given: small runs of messages
//! that use each codec.

#[path = "../tests/support/mod.rs"]
mod support;

use std::io;
use std::path::PathBuf;

use pgmi_wire::internal::Compression;

fn main() -> io::Result<()> {
    const CHECKSUM_BYTES: usize = 4;
    let dir = PathBuf::from(std::env::args().nth(1).unwrap_or_default());
    for (rows, method) in [(3, Compression::None), (40, Compression::Lz4), (100, Compression::Zstd)]
    {
        for (index, pair) in support::showcase(rows).1.windows(2).enumerate() {
            let frame = support::encode(&pair.to_vec(), method);
            let header_bytes = 2 + frame[1..].iter().take_while(|&&byte| byte >= 0x80).count();
            std::fs::write(
                dir.join(format!("{rows}-{index}")),
                &frame[header_bytes..frame.len() - CHECKSUM_BYTES],
            )?;
        }
    }
    let golden = include_bytes!("../tests/golden/v1.pgmi");
    std::fs::write(dir.join("golden"), golden)?;
    let second_frame =
        3 + (usize::from(golden[1] & 0x7f) | usize::from(golden[2]) << 7) + CHECKSUM_BYTES;
    let opening = b"H\x0aPGMI\x01\x04UTF8R\x07\0\0\0\0\0\0\0".as_slice();
    std::fs::write(dir.join("streamed"), [opening, &golden[second_frame + 3..]].concat())
}
