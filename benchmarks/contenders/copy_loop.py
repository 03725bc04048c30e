"""Copies each click to the recommendations topic in a transaction: `copy_loop.py BOOTSTRAP PREFIX`."""

import sys

from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.lease import create_fenced_producer
from nextclick_streams.settings import KafkaSettings

bootstrap, prefix = sys.argv[1:]
cluster = Cluster(KafkaSettings(bootstrap=bootstrap, prefix=prefix))
consumer = cluster.create_consumer({"group.id": prefix, "enable.partition.eof": False})
consumer.subscribe([cluster.topics.clicks])
producer = create_fenced_producer(cluster, "copy", 0)
while True:
    if (first := consumer.poll(1)) is not None:
        producer.begin_transaction()
        for message in [first, *consumer.consume(5000, 0)]:
            producer.produce(cluster.topics.recommendations, message.value(), message.key())
        offsets = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
        producer.commit_transaction()
