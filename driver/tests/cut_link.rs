//! A test as a user would write it.

use uhca::{Access, Status, kit::Pair};

#[test]
fn a_cut_link_fails_the_write() -> anyhow::Result<()> {
    let mut pair = Pair::new()?;
    pair.inject("link:drop=100%")?;
    let target = pair.b.pd.region(64, Access::REMOTE_WRITE)?;
    let mut batch = pair.a.qp.batch();
    batch.write(pair.a.pd.buffer(64)?, target.remote(), 1)?;
    batch.submit();
    assert_eq!(pair.a.wait()?.status, Status::RetriesExceeded);
    Ok(())
}
