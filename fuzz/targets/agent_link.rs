//! The host's side of the agent's protocol. Each part is all that one connection brings.
#![cfg_attr(fuzzing, no_main)]

use embercell_fuzz::{block_on, parts};
use embercell_protocol::greeting;
use embercell_protocol::link::{Link, Reader};
use embercell_protocol::message::{Answer, Call};
use tokio::io::{join, sink};
use tokio::sync::mpsc;

async fn drain(mut reader: Reader, total: &std::cell::Cell<usize>) {
    while let Some(bytes) = reader.next().await {
        total.set(total.get() + bytes.len());
    }
}

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let (link, total) = (Link::default(), std::cell::Cell::new(0));
    let (fresh, adopted) = (link.writer(0), link.resume_writer(3));
    let streams = async {
        tokio::join!(
            drain(link.reader(1), &total),
            drain(link.resume_reader(2, 100), &total),
            async { (fresh.write(&[0; 300]).await, fresh.end()) },
            async { (adopted.write(&[0; 300]).await, adopted.end()) },
        );
        std::future::pending().await
    };
    let connections = async {
        for part in parts(data) {
            // A few bytes at a time, so that the host sends and reads in between.
            let (mut agent, incoming) = tokio::io::duplex(16);
            let mut connection = join(incoming, sink());
            let speak = async move { drop(tokio::io::copy(&mut &*part, &mut agent).await) };
            let link = &link;
            let listen = async move {
                greeting::exchange(&mut connection).await.is_ok()
                    && link
                        .run(connection, mpsc::unbounded_channel::<Call>().1, |_: Option<Answer>| {})
                        .await
                        .is_transient()
            };
            if !tokio::join!(speak, listen).1 {
                break;
            }
        }
    };
    block_on(async {
        tokio::select! {
            biased;
            () = streams => {}
            () = connections => {}
        }
    });
    assert!(total.get() <= data.len(), "it read bytes that were never sent");
}
