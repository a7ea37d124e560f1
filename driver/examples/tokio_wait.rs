//! Awaiting completions under tokio. Any runtime that can wait on a descriptor works the same way.

use anyhow::Result;
use tokio::io::unix::AsyncFd;
use uhca::{Channel, Completion, Cq, Device, Inline, Qp, QpOptions, Trigger};

/// Sleeps until `cq`, which reports to `channel`, has a completion.
pub async fn next(cq: &mut Cq, channel: &AsyncFd<Channel>) -> Result<Completion> {
    loop {
        if let Some(completion) = cq.poll()? {
            return Ok(completion.ok()?);
        }
        // A completion that came after the poll still notifies, so there is no gap to close.
        cq.arm(Trigger::Any);
        let mut ready = channel.readable().await?;
        while channel.get_ref().take().is_some() {}
        ready.clear_ready();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::open(&std::env::var("UHCA_DEVICE").unwrap_or("model".into()))?;
    device.wait_until_active(1, std::time::Duration::from_secs(30))?;
    let pd = device.create_pd()?;
    let channel = device.create_channel()?;
    // SAFETY: a channel owns its descriptor, and never changes it.
    #[allow(unsafe_code)]
    let channel = unsafe { AsyncFd::register(channel) }.map_err(std::io::Error::from)?;
    let (send_cq, mut receive_cq) = (device.create_cq(16)?, channel.get_ref().create_cq(16)?);

    let mut sender: Qp = pd.create_qp(&send_cq, &send_cq, &QpOptions::default())?;
    let mut receiver: Qp = pd.create_qp(&send_cq, &receive_cq, &QpOptions::default())?;
    sender.connect(&receiver.endpoint()?)?;
    receiver.connect(&sender.endpoint()?)?;

    let words = ["wake", "me", "up"];
    for buffer in pd.buffers(words.len(), 16)? {
        receiver.post_receive(buffer, 0)?;
    }
    let listener = tokio::spawn(async move {
        for word in words {
            let done = next(&mut receive_cq, &channel).await?;
            let message = done
                .buffer
                .as_deref()
                .map(|bytes| &bytes[..done.bytes as usize]);
            assert_eq!(message, Some(word.as_bytes()));
            println!("received {word:?}");
        }
        anyhow::Ok(())
    });
    for word in words {
        // Lets the listener go to sleep first.
        tokio::task::yield_now().await;
        let mut batch = sender.batch();
        batch.send(Inline(word.as_bytes()), 0)?;
        batch.submit();
    }
    listener.await?
}

#[test]
fn runs() -> Result<()> {
    main()
}
