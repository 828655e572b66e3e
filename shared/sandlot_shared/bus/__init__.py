"""NATS and JetStream. PostgreSQL is the record: anything here may be lost or come twice."""
