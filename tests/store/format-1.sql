-- A durable instance and a swarm, as commit 4fb72fd stored them, by pg_dump. Never regenerate it.
CREATE TABLE public.exeunt_checkpoints (
    stream text NOT NULL,
    number bigint NOT NULL,
    data text NOT NULL,
    crc bigint NOT NULL
);
CREATE TABLE public.exeunt_format (
    version bigint NOT NULL
);
CREATE TABLE public.exeunt_items (
    stream text NOT NULL,
    key text NOT NULL,
    data text NOT NULL,
    crc bigint NOT NULL
);
CREATE TABLE public.exeunt_records (
    stream text NOT NULL,
    number bigint NOT NULL,
    data text NOT NULL,
    crc bigint NOT NULL,
    key text
);
CREATE TABLE public.exeunt_streams (
    name text NOT NULL,
    kind text NOT NULL,
    owner bigint,
    epoch bigint NOT NULL
);
INSERT INTO public.exeunt_checkpoints VALUES ('order-42', 0, '{"format":1,"machine":"m","status":"active","states":["new"],"context":{"n":0}}', 1299788314);
INSERT INTO public.exeunt_checkpoints VALUES ('order-42', 4, '{"format":1,"machine":"m","status":"active","states":["open.paid"],"context":{"n":1},"output":null,"serial":3,"history":{"open.back":["open.paid"]},"running":[{"token":"3","state":"open.paid","invoke":"packer","event":["RESUME",null],"context":{"n":1},"child":{"format":1,"machine":"m","status":"active","states":["packing"],"context":{"n":0},"output":null,"serial":1,"history":{},"running":[{"token":"1","state":"packing","after":"xstate.after.3600000.m.packing","index":0,"milliseconds":3600000}]}}]}', 3815745947);
INSERT INTO public.exeunt_format VALUES (1);
INSERT INTO public.exeunt_items VALUES ('order-42', '2:0', '[2,0,{"email":"receipt"}]', 369167341);
INSERT INTO public.exeunt_items VALUES ('order-42', '4:0', '[4,0,{"email":"receipt"}]', 2788972989);
INSERT INTO public.exeunt_items VALUES ('exeunt.swarm', 'f0f4194f3986c47c', '{"id":"f0f4194f3986c47c","team":"team","agent":"it","text":"caf\u00e9","number":1,"seat":1,"status":"done","result":"did: caf\u00e9","error":null,"attempts":1,"note":null,"predecessor":null,"successor":null,"previous_output":"","inbox":[],"lingers":11.5,"stuck_in":null,"output":""}', 55015867);
INSERT INTO public.exeunt_records VALUES ('order-42', 0, '{"do":["start"],"states":["new"],"digest":"4f55e83986f5f20c"}', 837391098, NULL);
INSERT INTO public.exeunt_records VALUES ('order-42', 1, '{"do":["fire","PAY",{"cents":3000}],"states":["open.charging"],"digest":"beb03de0d7089134","due":{}}', 370682911, 'payment-1');
INSERT INTO public.exeunt_records VALUES ('order-42', 2, '{"do":["resolve","1","receipt"],"states":["open.paid"],"digest":"283d0caec8197dc5","due":{"2/1":1798285792.3973897}}', 3494074941, NULL);
INSERT INTO public.exeunt_records VALUES ('order-42', 3, '{"do":["fire","HOLD",null],"states":["held"],"digest":"8235545388c49b2e"}', 4186499602, NULL);
INSERT INTO public.exeunt_records VALUES ('order-42', 4, '{"do":["fire","RESUME",null],"states":["open.paid"],"digest":"283d0caec8197dc5","due":{"3/1":1798285792.402665}}', 3550557773, NULL);
INSERT INTO public.exeunt_records VALUES ('order-42', 5, '{"do":["fire","BOX",null],"states":["open.paid"],"digest":"65374c8473f4b288","due":{"3/1":1798285792.402665}}', 4126574147, NULL);
INSERT INTO public.exeunt_records VALUES ('order-42', 6, '{"do":["fire","BOX",null],"states":["open.paid"],"digest":"34647608f483bb34","due":{"3/1":1798285792.402665}}', 361975464, NULL);
INSERT INTO public.exeunt_streams VALUES ('order-42', 'the machine m', NULL, 1);
INSERT INTO public.exeunt_streams VALUES ('exeunt.swarm', 'exeunt.swarm', 110808778308298921, 1);
ALTER TABLE ONLY public.exeunt_checkpoints
    ADD CONSTRAINT exeunt_checkpoints_pkey PRIMARY KEY (stream, number);
ALTER TABLE ONLY public.exeunt_format
    ADD CONSTRAINT exeunt_format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.exeunt_items
    ADD CONSTRAINT exeunt_items_pkey PRIMARY KEY (stream, key);
ALTER TABLE ONLY public.exeunt_records
    ADD CONSTRAINT exeunt_records_pkey PRIMARY KEY (stream, number);
ALTER TABLE ONLY public.exeunt_streams
    ADD CONSTRAINT exeunt_streams_pkey PRIMARY KEY (name);
CREATE UNIQUE INDEX exeunt_keys ON public.exeunt_records USING btree (stream, key) WHERE (key IS NOT NULL);
