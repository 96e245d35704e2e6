-- What an application keeps in a schema named receiver, which on the subscriber is the extension's.
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend member
WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, to_regnamespace('receiver')) AND classid <> 'pg_extension'::regclass
  AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (member.classid, member.objid, 'e'))
ORDER BY objid
