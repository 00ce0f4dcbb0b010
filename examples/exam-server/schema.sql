-- 1,000 candidates, whose passwords are "secret-1" and so on, and four papers of 160 KB.
create table papers (id int primary key, body text not null);
-- Stored as it is, so that a fetch does not decompress it.
alter table papers alter body set storage external;

create table candidates (
  id int primary key,
  password_hash bytea not null,
  paper int not null references papers,
  token uuid unique
);

create table answers (
  candidate int primary key references candidates,
  body text not null,
  handed_in timestamptz not null default now()
);

insert into papers
select paper, string_agg(rpad(format('Paper %s, question %s: %s', paper, n, md5(paper || '/' || n)), 159) || E'\n', '' order by n)
from generate_series(1, 4) paper, generate_series(1, 1024) n
group by paper;

-- A plain hash keeps logins out of the measurement. Real passwords need a slow, salted one.
insert into candidates
select id, sha256(convert_to('secret-' || id, 'UTF8')), 1 + id % 4 from generate_series(1, 1000) id;
